package service

import (
	"slices"

	"github.com/limitkv/limitkv/engine"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/engine/policy"
	"github.com/limitkv/limitkv/internal/format"
)

// Batch is calls that are executed in order. A front end adds each call's ops, ends the call with
// Accept, and after Execute finds one result for each op. A batch is for one goroutine.
type Batch struct {
	engine.Batch
	// Caller is the address that changes are logged with.
	Caller string
	// Revision makes the batch see the changes of policies that its caller has made before. Execute
	// raises it to cover those in this batch, which take effect for later batches.
	Revision uint64

	// accepted is how many of the ops have been validated.
	accepted int
	// audited is set if any op may need a line in the audit log.
	audited bool
	// format is the lowest format version of all shards, or 0 until a change needs it.
	format format.Version
	// formatStatus is the outcome of the linearizable read that preceded format.
	formatStatus limiter.Status
	// requests is what the ops that go by a policy ask for; see UsePolicy.
	requests []PolicyRequest
	// rejections has the reason for each result whose status is limiter.Rejected, by its index.
	rejections map[int]error
	// plain is empty, or has for each op the policy of a plain check and otherwise nil; see plain.go.
	plain []*policyStats
	// custom has the limit of each plain check whose assignment has changed it.
	custom    []policy.CustomLimit
	expansion expansion
}

// Batch lends out an empty batch, until Release.
func (s *Service) Batch() *Batch {
	if b, ok := s.batches.Get().(*Batch); ok {
		return b
	}
	return new(Batch)
}

// Release takes a batch back.
func (s *Service) Release(b *Batch) {
	b.Reset()
	s.batches.Put(b)
}

// Reset empties a batch, and keeps its room.
func (b *Batch) Reset() {
	b.Ops, b.requests, b.plain, b.custom, b.expansion.parts = b.Ops[:0], b.requests[:0], b.plain[:0], b.custom[:0], b.expansion.parts[:0]
	b.Caller, b.Revision, b.accepted, b.audited, b.rejections = "", 0, 0, false, nil
	b.format = 0
	b.formatStatus = limiter.OK
}

// Room is how many ops the batch has memory for.
func (b *Batch) Room() int { return max(cap(b.Ops), cap(b.expansion.Ops)) }

// UsesPolicies reports whether any op goes by a policy.
func (b *Batch) UsesPolicies() bool { return len(b.requests) > 0 }

// Add appends an op to the call that is being added. The pointer is valid until the next Add.
func (b *Batch) Add(kind limiter.Kind) *limiter.Op {
	b.audited = b.audited || isAudited(kind)
	b.Ops = append(b.Ops, limiter.Op{Kind: kind})
	return &b.Ops[len(b.Ops)-1]
}

// Pending returns the ops of the call that is being added.
func (b *Batch) Pending() []limiter.Op { return b.Ops[b.accepted:] }

// Discard drops the call that is being added.
func (b *Batch) Discard() { b.Ops = b.Ops[:b.accepted] }

// Accept ends the call that is being added. If that is invalid, it drops the call and says why.
func (b *Batch) Accept() error {
	for ops := b.Pending(); len(ops) > 0; {
		group := ops[:limiter.GroupLen(ops)]
		if err := validate(group); err != nil {
			b.Discard()
			return err
		}
		ops = ops[len(group):]
	}
	b.accepted = len(b.Ops)
	return nil
}

// Repeat adds the last call, which was a single op, again for each key. The keys are within
// limiter.MaxKeyBytes, and none is empty.
func (b *Batch) Repeat(keys [][]byte) {
	first := len(b.Ops)
	b.Ops = slices.Grow(b.Ops, len(keys))[:first+len(keys)]
	model, ops := &b.Ops[first-1], b.Ops[first:]
	for i, key := range keys {
		ops[i] = *model
		ops[i].Key = key
	}
	b.accepted = len(b.Ops)
}

// PolicyRequest is what a call that brings no rule says beside its key.
type PolicyRequest struct {
	// Default names the policy of a key that has no assignment.
	Default []byte
	// Label names the limit that a Clear is for. If it is not empty, an Adjust changes only that limit.
	Label []byte
	// Plan, if not nil, is used instead of looking up the key's assignment. It must stay valid until Execute returns.
	Plan *policy.Plan
}

// byPolicy stands for the algorithm of an op whose rules come from its key's policy. Such an op
// never reaches the engine. Its rule's Limit is its index in the batch's requests.
const byPolicy limiter.Algorithm = 0xff

// UsePolicy makes a Check, Peek, Adjust or Clear go by the policy of its key.
func (b *Batch) UsePolicy(op *limiter.Op, request PolicyRequest) {
	op.Rule = limiter.Rule{Algorithm: byPolicy, Limit: uint64(len(b.requests))}
	b.requests = append(b.requests, request)
}

// policyRequest returns nil for an op that has its own rule.
func (b *Batch) policyRequest(op *limiter.Op) *PolicyRequest {
	if op.Rule.Algorithm != byPolicy {
		return nil
	}
	return &b.requests[op.Rule.Limit]
}

// isLabelled reports whether an op that goes by a policy applies to only one of its limits.
func (b *Batch) isLabelled(op *limiter.Op) bool {
	if op.Kind != limiter.Clear && op.Kind != limiter.Adjust {
		return false
	}
	request := b.policyRequest(op)
	return request != nil && (op.Kind == limiter.Clear || len(request.Label) > 0)
}

func (b *Batch) reject(first, count int, err error) {
	if b.rejections == nil {
		b.rejections = map[int]error{}
	}
	for i := first; i < first+count; i++ {
		b.Results[i], b.rejections[i] = limiter.Result{Status: limiter.Rejected}, err
	}
}

// Err returns why the call with so many ops from index first on was not decided, or nil. Any status
// but Uncertain promises that nothing changed, so a call of which only a part failed is Uncertain.
func (b *Batch) Err(first, count int) (err error) {
	changed := false
	for i := first; i < first+count; i++ {
		switch result := &b.Results[i]; {
		case result.Status == limiter.Uncertain:
			return StatusError(limiter.Uncertain)
		case result.Status == limiter.OK:
			changed = changed || result.Allowed && (b.Ops[i].Kind == limiter.Reset || b.Ops[i].Kind == limiter.Settle)
		case err != nil:
		case b.rejections[i] != nil:
			err = b.rejections[i]
		default:
			err = StatusError(result.Status)
		}
	}
	if err != nil && changed {
		return StatusError(limiter.Uncertain)
	}
	return err
}
