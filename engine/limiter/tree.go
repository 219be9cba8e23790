package limiter

import "math/rand/v2"

// The sizes that the allocator gives a node and an item, for estimates of memory.
const nodeBytes, itemBytes = 48, 80

// item is what a tree holds: a sealed chunk of a log, or a lease, whose chunk has no data
// but only an end and a cost.
type item struct {
	chunk
	id string
}

// tree is an immutable treap ordered by key, which is the item's end, and then by id. Every node
// knows the amount below it. A change copies one path and shares the rest, so a node is kept to
// 48 bytes. nil is empty.
type tree struct {
	key         Micros
	item        *item
	left, right *tree
	cost        uint64
	entries     uint32
	priority    uint32
}

func (t *tree) sum() amount {
	if t == nil {
		return amount{}
	}
	return amount{t.cost, uint64(t.entries)}
}

// over returns a copy of the node with other children, and the total that they make.
func (t *tree) over(left, right *tree, total amount) *tree {
	return &tree{t.key, t.item, left, right, total.cost, uint32(total.entries), t.priority}
}

func (t *tree) withLeft(left *tree) *tree {
	return t.over(left, t.right, t.sum().minus(t.left.sum()).plus(left.sum()))
}

func (t *tree) withRight(right *tree) *tree {
	return t.over(t.left, right, t.sum().minus(t.right.sum()).plus(right.sum()))
}

func (t *tree) before(key Micros, id string) bool {
	return t.key < key || t.key == key && t.item.id < id
}

func (t *tree) is(key Micros, id string) bool { return t.key == key && t.item.id == id }

// firstAfter returns the first item whose key is after now, or nil.
func (t *tree) firstAfter(now Micros) (first *item) {
	for t != nil {
		if t.key > now {
			first, t = t.item, t.left
		} else {
			t = t.right
		}
	}
	return first
}

// last returns the last item of a tree that is not empty.
func (t *tree) last() *item {
	for t.right != nil {
		t = t.right
	}
	return t.item
}

// amountAfter sums the items whose key is after now.
func (t *tree) amountAfter(now Micros) (sum amount) {
	for t != nil {
		if t.key > now {
			sum, t = sum.plus(t.sum().minus(t.left.sum())), t.left
		} else {
			t = t.right
		}
	}
	return sum
}

// until returns how long it takes for the items to fit in room.
// It fills the room from the last item back, and waits for the first that does not fit.
func (t *tree) until(room amount, now Micros) Micros {
	for t != nil {
		if !t.right.sum().fits(room) {
			t = t.right
			continue
		}
		if room = room.minus(t.right.sum()); !t.item.amount.fits(room) {
			return max(0, t.item.fitsAt(room)-now)
		}
		room, t = room.minus(t.item.amount), t.left
	}
	return 0
}

// insert adds an item, keyed by its end.
func (t *tree) insert(it *item) *tree { return union(t, leaf(it)) }

func leaf(it *item) *tree {
	return &tree{key: it.to, item: it, cost: it.amount.cost, entries: uint32(it.amount.entries), priority: rand.Uint32()}
}

// treeOf returns a tree of items that are in order.
func treeOf(items []*item) (t *tree) {
	for _, it := range items {
		t = join(t, leaf(it))
	}
	return t
}

// union merges two trees that have no item in common. Items that are neighbours share the copy of their path.
func union(a, b *tree) *tree {
	switch {
	case a == nil:
		return b
	case b == nil:
		return a
	case a.priority < b.priority:
		a, b = b, a
	}
	before, rest := b.split(a.key, a.item.id)
	return a.over(union(a.left, before), union(a.right, rest), a.sum().plus(b.sum()))
}

// split copies nothing if all items fall on one side.
func (t *tree) split(key Micros, id string) (before, rest *tree) {
	switch {
	case t == nil:
		return nil, nil
	case t.before(key, id):
		before, rest = t.right.split(key, id)
		if rest == nil {
			return t, nil
		}
		return t.withRight(before), rest
	default:
		before, rest = t.left.split(key, id)
		if before == nil {
			return nil, t
		}
		return before, t.withLeft(rest)
	}
}

func (t *tree) remove(key Micros, id string) *tree {
	switch {
	case t == nil:
		return nil
	case t.is(key, id):
		return join(t.left, t.right)
	case t.before(key, id):
		return t.withRight(t.right.remove(key, id))
	default:
		return t.withLeft(t.left.remove(key, id))
	}
}

func join(left, right *tree) *tree {
	switch {
	case left == nil:
		return right
	case right == nil:
		return left
	case left.priority > right.priority:
		return left.withRight(join(left.right, right))
	default:
		return right.withLeft(join(left, right.left))
	}
}

// dropThrough removes the items whose key is not after now, and copies nothing if there are none.
func (t *tree) dropThrough(now Micros) *tree {
	for t != nil && t.key <= now {
		t = t.right
	}
	if t == nil {
		return nil
	}
	if left := t.left.dropThrough(now); left != t.left {
		return t.withLeft(left)
	}
	return t
}

// walk visits the items in order for as long as visit returns true, and reports whether it always did.
func (t *tree) walk(visit func(*item) bool) bool {
	return t == nil || t.left.walk(visit) && visit(t.item) && t.right.walk(visit)
}
