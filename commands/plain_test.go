package commands

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/service"
)

// decideAtRandom sends batches of checks by policies of one limit, and returns all that a caller or
// an operator can see of them. Each batch ends with the lines in last, whose results are left out.
func decideAtRandom(t *testing.T, seed uint64, last ...string) (seen []string) {
	s := newTestSession(t, func(node service.Node) service.Node { return node })
	for _, line := range []string{
		"rl.policy set bucket burst token 20 1h", "rl.policy set billed monthly fixed 9 month", "rl.policy set logins tries log 3 1m block 1h",
		"rl.assign a bucket", "rl.assign b billed", "rl.assign c logins", "rl.assign api: bucket prefix", "rl.assign api:vip: billed prefix", "rl.ban other",
		"rl.assign d bucket limit burst 30 burst 7", "rl.assign e billed limit monthly 12 from 2026-03-15",
	} {
		s.openBatch().Caller = "test"
		s.batch.configures = true
		enqueueLine(t, s, bytes.Fields([]byte(line)))
	}
	s.runBatch()

	r := rand.New(rand.NewPCG(seed, 0))
	calls := []string{"a", "b", "c", "d", "e", "api:1", "api:2", "api:vip:1", "d fixed 5 1m"}
	options := []string{"", "cost 2", "cost 4", "id once"}
	for range 5 {
		count := 1 + r.IntN(100)
		for range count {
			enqueueLine(t, s, bytes.Fields(fmt.Appendf(nil, "rl.check %s %s", calls[r.IntN(len(calls))], options[r.IntN(len(options))])))
		}
		for _, line := range last {
			enqueueLine(t, s, bytes.Fields([]byte(line)))
		}
		b := s.batch
		s.execute(b)
		for i := range count {
			seen = append(seen, fmt.Sprint(b.Results[i]))
			for d := range b.Details(i) {
				seen = append(seen, fmt.Sprint(d.Policy, d.Label, d.WindowName(), d.Result))
			}
		}
		s.closeBatch()
	}
	for l := range s.service.PolicyLimits() {
		require.Positive(t, l.Allowed.Load()+l.Denied.Load(), l.Policy)
		seen = append(seen, fmt.Sprint(l.Policy, l.Allowed.Load(), l.NearLimit.Load(), l.Denied.Load()))
	}
	return seen
}

func TestChecksDecidedInPlaceAgreeWithExpandedOnes(t *testing.T) {
	for seed := range uint64(20) {
		// A peek by a policy, or a banned key, makes the service expand the whole batch.
		inPlace := decideAtRandom(t, seed)
		require.Equal(t, inPlace, decideAtRandom(t, seed, "rl.peek a"), "seed %d", seed)
		require.Equal(t, inPlace, decideAtRandom(t, seed, "rl.check other token 1 1s"), "seed %d", seed)
	}
}
