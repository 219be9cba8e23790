package workload

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/limitkv/limitkv/engine/limiter"
)

// A tally has these headings, and one for each outcome.
const (
	FaultsHeading   = "faults"
	RoundsHeading   = "rounds"
	CommandsHeading = "commands on long windows"
	verdictsHeading = "verdicts of RL.CHECK"
)

// RepeatAfterUnknown is counted under CommandsHeading.
const RepeatAfterUnknown = "repeat of an ID after an unknown outcome"

const byPolicy = "call by a policy"

func verdictName(windows string, algorithm limiter.Algorithm, allowed bool) string {
	if allowed {
		return windows + " " + algorithm.String() + " allowed"
	}
	return windows + " " + algorithm.String() + " denied"
}

// Tally counts what happened, by heading and name. What it counts, its parent counts too.
type Tally struct {
	parent *Tally
	mu     sync.Mutex
	counts map[string]map[string]int
}

// NewTally returns an empty tally. parent may be nil.
func NewTally(parent *Tally) *Tally {
	return &Tally{parent: parent, counts: map[string]map[string]int{}}
}

// Add counts one.
func (t *Tally) Add(heading, name string) {
	if t.parent != nil {
		t.parent.Add(heading, name)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.counts[heading] == nil {
		t.counts[heading] = map[string]int{}
	}
	t.counts[heading][name]++
}

// Reply counts a call under its outcome.
func (t *Tally) Reply(r Reply) { t.Add(string(r.Outcome), cmp.Or(r.Cause, "calls")) }

// Under returns the counts under a heading, by name.
func (t *Tally) Under(heading string) map[string]int {
	t.mu.Lock()
	defer t.mu.Unlock()
	return maps.Clone(t.counts[heading])
}

// Total returns the sum of the counts under a heading.
func (t *Tally) Total(heading string) (total int) {
	for _, count := range t.Under(heading) {
		total += count
	}
	return total
}

// Surprises returns an error if any call has failed in a way that no fault excuses.
func (t *Tally) Surprises() error {
	if surprises := t.Under(string(Surprising)); len(surprises) > 0 {
		return fmt.Errorf("errors that no fault excuses: %v", surprises)
	}
	return nil
}

func (t *Tally) enoughCalls() error {
	const callsPerRound, answersPerUnknown = 50, 5
	commands, rounds := t.Total(CommandsHeading), t.Total(RoundsHeading)
	answered, unknown := t.Total(string(Answered)), t.Total(string(Unknown))
	if commands <= callsPerRound*rounds || answered <= answersPerUnknown*unknown {
		return fmt.Errorf("too little to judge by: %d commands on long windows in %d rounds, and %d calls answered to %d unknown",
			commands, rounds, answered, unknown)
	}
	return nil
}

// covered returns an error unless every command has been answered, and every algorithm has
// both allowed and denied, on long windows and on short.
func (t *Tally) covered(quotas bool) error {
	wanted := []string{string(Check), string(MultiCheck), string(Peek), string(Settle), string(Reset), string(Acquire), string(Release)}
	if quotas {
		wanted = append(wanted, string(Adjust), string(Clear), string(Partial), byPolicy)
	}
	for _, algorithm := range Algorithms {
		for _, allowed := range []bool{true, false} {
			wanted = append(wanted, verdictName("long", algorithm, allowed), verdictName("short", algorithm, allowed))
		}
	}
	commands, verdicts := t.Under(CommandsHeading), t.Under(verdictsHeading)
	if missing := slices.DeleteFunc(wanted, func(name string) bool { return commands[name]+verdicts[name] > 0 }); len(missing) > 0 {
		return fmt.Errorf("the clients never saw %q", missing)
	}
	return nil
}

func (t *Tally) String() string {
	var text strings.Builder
	for _, heading := range []string{
		FaultsHeading, RoundsHeading, string(Answered), string(Refused), string(Unknown), CommandsHeading, verdictsHeading,
	} {
		counts := t.Under(heading)
		fmt.Fprintf(&text, "\n%8d %s", t.Total(heading), heading)
		for _, name := range slices.Sorted(maps.Keys(counts)) {
			fmt.Fprintf(&text, "\n%16d %s", counts[name], name)
		}
	}
	return text.String()
}
