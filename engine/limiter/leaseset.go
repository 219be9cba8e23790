package limiter

import (
	"hash/maphash"
	"math/bits"
)

// leaseSet is any number of leases, to be found by end or by id. It is immutable, and nil is empty.
type leaseSet struct {
	byEnd *tree
	byID  *idTrie
	// soonest and latest are the first and the last end. They answer most queries without a search.
	soonest, latest Micros
}

func newLeaseSet(byEnd *tree, byID *idTrie) *leaseSet {
	if byEnd == nil {
		return nil
	}
	return &leaseSet{byEnd, byID, byEnd.firstAfter(0).to, byEnd.last().to}
}

func (s *leaseSet) used(now Micros) amount {
	switch {
	case s == nil:
		return amount{}
	case now < s.soonest:
		return s.byEnd.sum()
	default:
		return s.byEnd.amountAfter(now)
	}
}

func (s *leaseSet) until(room amount, now Micros) Micros {
	switch {
	case s == nil:
		return 0
	case room.cost == 0:
		return max(0, s.latest-now)
	default:
		return s.byEnd.until(room, now)
	}
}

func (s *leaseSet) find(id []byte) *item {
	if s == nil {
		return nil
	}
	return s.byID.find(id)
}

// with adds leases whose ids the set does not have.
func (s *leaseSet) with(leases []*item) *leaseSet {
	if s == nil {
		s = &leaseSet{}
	}
	byID := s.byID
	for _, lease := range leases {
		hash := maphash.String(idSeed, lease.id)
		byID = byID.insert(lease, hash, hash)
	}
	return newLeaseSet(union(s.byEnd, treeOf(leases)), byID)
}

// without removes a lease that the set has.
func (s *leaseSet) without(lease *item) *leaseSet {
	return newLeaseSet(s.byEnd.remove(lease.to, lease.id), s.byID.remove(lease, maphash.String(idSeed, lease.id)))
}

// endingAfter keeps the leases that end after now. It takes linear time.
func (s *leaseSet) endingAfter(now Micros) *leaseSet {
	if s == nil {
		return nil
	}
	return newLeaseSet(s.byEnd.dropThrough(now), s.byID.endingAfter(now))
}

var idSeed = maphash.MakeSeed()

// trieBits makes a node of an idTrie as large as one of a tree, and its paths a third as long.
const trieBits = 2

// idTrie is an immutable digital search tree. The hash of an id spells a path, trieBits for each
// step, and the lease is in some node along that path. nil is empty.
type idTrie struct {
	lease    *item
	hash     uint64
	children [1 << trieBits]*idTrie
}

// step returns the child that a path goes to, and the rest of the path.
func step(path uint64) (child, rest uint64) {
	return path % (1 << trieBits), bits.RotateLeft64(path, -trieBits)
}

func (t *idTrie) find(id []byte) *item {
	hash := maphash.Bytes(idSeed, id)
	for path := hash; t != nil; {
		if t.hash == hash && t.lease.id == string(id) {
			return t.lease
		}
		child, rest := step(path)
		t, path = t.children[child], rest
	}
	return nil
}

func (t *idTrie) withChild(i uint64, child *idTrie) *idTrie {
	next := *t
	next.children[i] = child
	return &next
}

func (t *idTrie) insert(lease *item, hash, path uint64) *idTrie {
	if t == nil {
		return &idTrie{lease: lease, hash: hash}
	}
	child, rest := step(path)
	return t.withChild(child, t.children[child].insert(lease, hash, rest))
}

// remove takes out a lease that the trie has.
func (t *idTrie) remove(lease *item, path uint64) *idTrie {
	if t.lease == lease {
		return t.withoutRoot()
	}
	child, rest := step(path)
	return t.withChild(child, t.children[child].remove(lease, rest))
}

// withoutRoot moves a child's lease up, which keeps it on its own path.
func (t *idTrie) withoutRoot() *idTrie {
	for i, child := range t.children {
		if child != nil {
			next := t.withChild(uint64(i), child.withoutRoot())
			next.lease, next.hash = child.lease, child.hash
			return next
		}
	}
	return nil
}

func (t *idTrie) endingAfter(now Micros) *idTrie {
	if t == nil {
		return nil
	}
	next := *t
	for i, child := range t.children {
		next.children[i] = child.endingAfter(now)
	}
	switch {
	case t.lease.to <= now:
		return next.withoutRoot()
	case next == *t:
		return t
	default:
		return new(next)
	}
}
