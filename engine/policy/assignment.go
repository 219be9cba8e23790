package policy

import (
	"encoding/binary"
	"math"

	"github.com/limitkv/limitkv/engine/calendar"
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/wire"
)

// policyID stands for a policy in the assignments' records, which would otherwise each spell
// its name. IDs are local to one catalog, and never used twice.
type policyID uint32

// assignment is one of the two that a key or prefix can have. The zero assignment is none.
type assignment struct {
	policy policyID
	from   calendar.Date
	// ends is 0 for the permanent assignment.
	ends limiter.Micros
	// overrides is encoded.
	overrides []byte
	// noFrom and inheritsOverrides are Change.NoFrom and Change.InheritOverrides.
	noFrom, inheritsOverrides bool
}

// An encoded assignment has its flags above its date, so that they take no byte of their own.
const (
	dateBits    = 22
	noFromBit   = 1 << dateBits
	inheritsBit = 2 << dateBits
	_           = noFromBit - 1 - calendar.MaxDate // This does not compile unless every date fits.
)

// definesDate reports whether a.from is the billing date even if it is 0. Otherwise the assignment inherits one.
func (a *assignment) definesDate() bool { return a.from != 0 || a.ends == 0 || a.noFrom }

// toChange returns the change that would create a, under the name n, at the time now.
func (a *assignment) toChange(n name, policyName string, now limiter.Micros) Change {
	change := n.toChange(Assign)
	change.Policy.Name = policyName
	change.For = max(0, a.ends-now)
	change.From = a.from
	change.NoFrom = a.noFrom
	change.Overrides = a.decodeOverrides()
	change.InheritOverrides = a.inheritsOverrides
	return change
}

// pair is the value of a key or prefix among the assignments. It is encoded as the permanent
// assignment and then, if there is one, the temporary one.
type pair struct{ permanent, temporary assignment }

func (p *pair) append(dst []byte) []byte {
	switch {
	case p.temporary.policy != 0:
		return p.temporary.append(p.permanent.append(dst))
	case p.permanent.policy != 0:
		return p.permanent.append(dst)
	}
	return dst
}

func (a *assignment) append(dst []byte) []byte {
	dateField := uint64(a.from)
	if a.noFrom {
		dateField |= noFromBit
	}
	if a.inheritsOverrides {
		dateField |= inheritsBit
	}
	return wire.AppendBytes(wire.AppendUint(wire.AppendUint(wire.AppendUint(dst, a.policy), a.ends), dateField), a.overrides)
}

// read decodes a value, without a temporary assignment that has ended by now.
func (p *pair) read(value []byte, now limiter.Micros) {
	*p = pair{}
	if r := wire.NewReader(value); r.Len() > 0 {
		p.permanent.read(&r)
		if r.Len() > 0 {
			p.temporary.read(&r)
		}
	}
	if p.temporary.ends <= now {
		p.temporary = assignment{}
	}
}

func (a *assignment) read(r *wire.Reader) {
	a.policy, a.ends = policyID(r.Uint(math.MaxUint32)), readDuration(r, math.MaxInt64)
	dateField := r.Uint(math.MaxUint32)
	a.from = calendar.Date(dateField & (1<<dateBits - 1))
	a.noFrom = dateField&noFromBit != 0
	a.inheritsOverrides = dateField&inheritsBit != 0
	a.overrides = r.Bytes(math.MaxUint16)
}

// readPermanent returns the policy of a value's permanent assignment, and puts its date and overrides in plan.
// It returns 0 if there is none, or a temporary one hides it.
func readPermanent(value []byte, now limiter.Micros, plan *Plan) policyID {
	const noEndDateOrOverrides = "\x00\x00\x00"
	if id, size := binary.Uvarint(value); string(value[size:]) == noEndDateOrOverrides {
		plan.From, plan.overrides = 0, nil
		return policyID(id)
	}
	var p pair
	if p.read(value, now); p.temporary.policy != 0 {
		return 0
	}
	plan.From, plan.overrides = p.permanent.from, p.permanent.overrides
	return p.permanent.policy
}

// held returns the assignments that exist, the permanent one first.
func (p *pair) held() (held []*assignment) {
	for _, a := range [...]*assignment{&p.permanent, &p.temporary} {
		if a.policy != 0 {
			held = append(held, a)
		}
	}
	return held
}

// pairEnds returns the expiry of the temporary assignment in value, or 0 if there is none.
func pairEnds(value []byte) limiter.Micros {
	var p pair
	p.read(value, 0)
	return p.temporary.ends
}

// trimPair returns the part of value that encodes its permanent assignment, which is empty if there is none.
func trimPair(value []byte) []byte {
	var permanent assignment
	r := wire.NewReader(value)
	permanent.read(&r)
	if permanent.policy == 0 {
		return nil
	}
	return value[:r.Offset()]
}

func (a *assignment) decodeOverrides() []Override {
	r := wire.NewReader(a.overrides)
	return readOverrides(&r)
}

// banEnds decodes the value of a key or prefix among the bans: when the ban ends, or 0 if it does not.
func banEnds(value []byte) limiter.Micros {
	r := wire.NewReader(value)
	return readDuration(&r, math.MaxInt64)
}

// banLeft returns how long a ban still lasts: limiter.Never for one without an end, and 0 for none.
func banLeft(value []byte, now limiter.Micros) limiter.Micros {
	if ends := banEnds(value); ends != 0 || len(value) == 0 {
		return max(0, ends-now)
	}
	return limiter.Never
}
