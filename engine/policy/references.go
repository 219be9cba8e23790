package policy

import (
	"cmp"
	"maps"
	"math/bits"
	"slices"
	"strings"
	"sync/atomic"
	"unsafe"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/wire"
)

// referenceIndex records how the assignments refer to each policy, so that Set and Delete are decided without a scan
// of the assignments. Catalog.writing guards all of it but sizeBytes.
//
// Invariants:
//  1. The index has exactly the references of the values in Catalog.assignments, expired ones included.
//  2. Every query skips expired references. A decision therefore does not depend on when a replica last swept, or on
//     whether it started from a snapshot.
//  3. A definition that accepts the first unexpired reference of a class accepts all references of that class.
type referenceIndex struct {
	byPolicy  map[policyID]map[referenceClass]*referenceSet
	sizeBytes atomic.Int64
}

// referenceClass groups the references that constrain a definition in the same way. An assignment has one reference
// for its date and one for each override. If it has neither, it has one in the zero class.
type referenceClass struct {
	// label is set for an override.
	label             string
	hasBurst, hasDate bool
}

// reference is one override's limit and burst, or zeros, and the expiry of its assignment.
type reference struct {
	count, burst uint64
	expiry       limiter.Micros
}

// getFillRatio returns a fraction that is proportional to the time that the override's bucket takes to fill. Without
// a burst, all overrides of a class share the burst of the definition. A count of 0 is valid with any burst.
func (r *reference) getFillRatio() (numerator, denominator uint64) {
	if r.count == 0 {
		return 0, 1
	}
	return max(r.burst, 1), r.count
}

// compareReferences orders by descending fill ratio, and otherwise equal references by descending expiry.
func compareReferences(a, b *reference) int {
	if a.count == b.count && a.burst == b.burst {
		return cmp.Compare(b.expiry, a.expiry)
	}
	aNumerator, aDenominator := a.getFillRatio()
	bNumerator, bDenominator := b.getFillRatio()
	aHigh, aLow := bits.Mul64(aNumerator, bDenominator)
	bHigh, bLow := bits.Mul64(bNumerator, aDenominator)
	return cmp.Or(cmp.Compare(bHigh, aHigh), cmp.Compare(bLow, aLow), cmp.Compare(a.count, b.count), cmp.Compare(a.burst, b.burst))
}

// update adds (delta 1) or removes (delta -1) the references of a value in Catalog.assignments.
func (x *referenceIndex) update(value []byte, delta int32) {
	var p pair
	p.read(value, 0)
	for _, a := range [...]*assignment{&p.permanent, &p.temporary} {
		if a.policy == 0 {
			continue
		}
		expiry := cmp.Or(a.ends, neverExpires)
		if a.from != 0 || len(a.overrides) == 0 {
			x.updateClass(a.policy, referenceClass{hasDate: a.from != 0}, reference{expiry: expiry}, delta)
		}
		for r := wire.NewReader(a.overrides); r.Len() > 0; {
			label, count, burst := readOverride(&r)
			x.updateClass(a.policy, referenceClass{label: string(label), hasBurst: burst != 0}, reference{count, burst, expiry}, delta)
		}
	}
}

func (x *referenceIndex) updateClass(id policyID, class referenceClass, r reference, delta int32) {
	classes := x.byPolicy[id]
	if classes == nil {
		classes = map[referenceClass]*referenceSet{}
		x.byPolicy[id] = classes
	}
	set := classes[class]
	if set == nil {
		set = new(referenceSet)
		classes[class] = set
	}
	if growthBytes := set.update(r, delta); growthBytes != 0 {
		x.sizeBytes.Add(int64(growthBytes))
	}
	if len(set.chunks) == 0 {
		delete(classes, class)
	}
	if len(classes) == 0 {
		delete(x.byPolicy, id)
	}
}

// check returns the error of a definition next that does not accept an unexpired assignment of the policy id.
func (x *referenceIndex) check(id policyID, next *Policy, now limiter.Micros) error {
	// The order makes the error the same on every call.
	classes := slices.SortedFunc(maps.Keys(x.byPolicy[id]), func(a, b referenceClass) int {
		return cmp.Or(strings.Compare(a.label, b.label), cmp.Compare(flagIf(a.hasBurst, 1), flagIf(b.hasBurst, 1)))
	})
	for _, class := range classes {
		var err error
		switch r := x.byPolicy[id][class].findFirstUnexpired(now); {
		case r == nil:
		case class.hasDate:
			err = next.checkAnchorable()
		case class.label != "":
			err = next.accepts([]Override{{class.label, r.count, r.burst}}, 0)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// isAssigned reports whether the policy id has an unexpired assignment.
func (x *referenceIndex) isAssigned(id policyID, now limiter.Micros) bool {
	for _, set := range x.byPolicy[id] {
		if set.findFirstUnexpired(now) != nil {
			return true
		}
	}
	return false
}

// referenceSet is a multiset in the order of compareReferences. No chunk is empty.
type referenceSet struct{ chunks [][]countedReference }

type countedReference struct {
	reference
	multiplicity int32
}

// maxChunkLength bounds the bytes that an insertion moves to 8 KiB.
const maxChunkLength = 256

// findFirstUnexpired returns nil if all references have expired. The sweep removes expired references within about a
// minute, which bounds how many are skipped.
func (s *referenceSet) findFirstUnexpired(now limiter.Micros) *reference {
	for _, chunk := range s.chunks {
		for i := range chunk {
			if chunk[i].expiry > now {
				return &chunk[i].reference
			}
		}
	}
	return nil
}

// update changes the multiplicity of r by delta, and returns the change in allocated bytes.
func (s *referenceSet) update(r reference, delta int32) (growthBytes int) {
	if len(s.chunks) == 0 {
		s.chunks = append(s.chunks, nil)
	}
	chunkIndex, _ := slices.BinarySearchFunc(s.chunks[:len(s.chunks)-1], r, func(chunk []countedReference, r reference) int {
		return compareReferences(&chunk[len(chunk)-1].reference, &r)
	})
	chunk := s.chunks[chunkIndex]
	growth := -cap(chunk)
	index, found := slices.BinarySearchFunc(chunk, r, func(element countedReference, r reference) int {
		return compareReferences(&element.reference, &r)
	})
	if !found {
		chunk = slices.Insert(chunk, index, countedReference{reference: r})
	}
	chunk[index].multiplicity += delta
	if chunk[index].multiplicity == 0 {
		chunk = slices.Delete(chunk, index, index+1)
	}
	switch {
	case len(chunk) == 0:
		s.chunks = slices.Delete(s.chunks, chunkIndex, chunkIndex+1)
		return growth * int(unsafe.Sizeof(countedReference{}))
	case len(chunk) == maxChunkLength:
		upperHalf := slices.Clone(chunk[maxChunkLength/2:])
		s.chunks = slices.Insert(s.chunks, chunkIndex+1, upperHalf)
		growth += cap(upperHalf)
		chunk = slices.Clone(chunk[:maxChunkLength/2])
	case len(chunk) < cap(chunk)/4:
		chunk = slices.Clone(chunk)
	}
	s.chunks[chunkIndex] = chunk
	return (growth + cap(chunk)) * int(unsafe.Sizeof(countedReference{}))
}
