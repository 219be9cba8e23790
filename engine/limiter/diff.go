package limiter

import (
	"cmp"
	"math"

	"github.com/limitkv/limitkv/internal/wire"
)

// A sliding log or a lease pool can be too large to send at once. Diff describes the difference
// between two versions of one as a sequence of edits, which may be split at any point:
//
//	edit    varint(end), varint(cost), then varint(call count) for a log or the lease ID for a pool
//	edits   any number of edits, then 0
//
// A cost of 0 removes the element.

// element is one log entry or one lease.
type element struct {
	end    Micros
	id     string
	amount amount
}

// Elements is an immutable version of a state's log entries or leases. The zero value is empty.
type Elements struct {
	log  chargeLog
	pool *pool
}

// GetElements returns the state's log entries or leases, in constant time.
func (s *State) GetElements() Elements { return Elements{s.log, s.pool} }

// SetElements replaces the state's log entries or leases.
func (s *State) SetElements(elements Elements) { s.log, s.pool = elements.log, elements.pool }

// HasElements reports whether a record with this header can hold log entries or leases.
func (h *Header) HasElements() bool {
	return h.ID == nil && (h.Rule.Algorithm == Log || h.Rule.Algorithm == Leases)
}

// cursorFrame is a subtree or, if subtree is nil, a single item.
type cursorFrame struct {
	subtree *tree
	item    *item
}

// elementCursor iterates over elements in order of end and ID.
type elementCursor struct {
	// loaded holds the remaining elements of the current item. They precede those on the stack.
	loaded []element
	stack  []cursorFrame
}

func newElementCursor(elements Elements) elementCursor {
	var cursor elementCursor
	root := elements.log.sealed
	if len(elements.log.open.data) > 0 {
		cursor.stack = append(cursor.stack, cursorFrame{item: &item{chunk: elements.log.open}})
	}
	if leases := elements.pool; leases != nil {
		root = treeOf(leases.recents())
		if leases.older != nil {
			root = union(root, leases.older.byEnd)
		}
	}
	cursor.pushSubtree(root)
	return cursor
}

func (c *elementCursor) pushSubtree(subtree *tree) {
	if subtree != nil {
		c.stack = append(c.stack, cursorFrame{subtree: subtree})
	}
}

// peekFrame returns the frame that holds the next element. It returns the zero frame if that
// element is already loaded, or if there is none.
func (c *elementCursor) peekFrame() cursorFrame {
	if len(c.loaded) > 0 || len(c.stack) == 0 {
		return cursorFrame{}
	}
	return c.stack[len(c.stack)-1]
}

func (c *elementCursor) popFrame() { c.stack = c.stack[:len(c.stack)-1] }

// expandFrame replaces the next frame by its children or, for an item, loads its elements.
func (c *elementCursor) expandFrame() {
	frame := c.peekFrame()
	c.popFrame()
	switch {
	case frame.subtree != nil:
		c.pushSubtree(frame.subtree.right)
		c.stack = append(c.stack, cursorFrame{item: frame.subtree.item})
		c.pushSubtree(frame.subtree.left)
	case len(frame.item.data) == 0:
		c.loaded = append(c.loaded, element{frame.item.to, frame.item.id, frame.item.amount})
	default:
		for end, charged := range frame.item.all() {
			c.loaded = append(c.loaded, element{end: end, amount: charged})
		}
	}
}

func (c *elementCursor) popElement() element {
	next := c.loaded[0]
	c.loaded = c.loaded[1:]
	return next
}

// Diff generates the edits that transform one version of a log or pool into another. It skips the
// subtrees that the versions share, so its cost is proportional to the number of changes.
type Diff struct{ base, target elementCursor }

// NewDiff returns the difference from base to target.
func NewDiff(base, target Elements) *Diff {
	return &Diff{newElementCursor(base), newElementCursor(target)}
}

// nextEdit returns the next element that differs, with a zero amount if the target lacks it.
func (d *Diff) nextEdit() (edit element, found bool) {
	for {
		base, target := d.base.peekFrame(), d.target.peekFrame()
		switch {
		case base == target && base != cursorFrame{}:
			d.base.popFrame()
			d.target.popFrame()
		case base.subtree != nil && base.subtree.entries >= uint32(target.subtree.sum().entries):
			d.base.expandFrame()
		case target != cursorFrame{}:
			d.target.expandFrame()
		case base != cursorFrame{}:
			d.base.expandFrame()
		case len(d.base.loaded) == 0 && len(d.target.loaded) == 0:
			return element{}, false
		default:
			edit, found = d.mergeElement()
			if found {
				return edit, true
			}
		}
	}
}

// mergeElement consumes the first loaded element of either cursor, and reports whether it differs.
func (d *Diff) mergeElement() (edit element, differs bool) {
	order := cmp.Compare(len(d.target.loaded), len(d.base.loaded))
	if len(d.base.loaded) > 0 && len(d.target.loaded) > 0 {
		base, target := &d.base.loaded[0], &d.target.loaded[0]
		order = cmp.Or(cmp.Compare(base.end, target.end), cmp.Compare(base.id, target.id))
	}
	switch {
	case order < 0:
		edit = d.base.popElement()
		edit.amount = amount{}
		return edit, true
	case order > 0:
		return d.target.popElement(), true
	default:
		edit = d.target.popElement()
		return edit, d.base.popElement() != edit
	}
}

// AppendEdits appends the next edits until len(dst) reaches maxBytes, and at least one if any is
// left. It omits elements that have ended at now, and reports whether the diff is exhausted.
func (d *Diff) AppendEdits(dst []byte, algorithm Algorithm, now Micros, maxBytes int) (_ []byte, exhausted bool) {
	for start := len(dst); len(dst) == start || len(dst) < maxBytes; {
		edit, found := d.nextEdit()
		switch {
		case !found:
			return append(dst, 0), true
		case edit.end <= now:
		case algorithm == Log:
			dst = appendUints(dst, uint64(edit.end), edit.amount.cost, edit.amount.entries)
		default:
			dst = wire.AppendBytes(appendUints(dst, uint64(edit.end), edit.amount.cost), edit.id)
		}
	}
	return append(dst, 0), false
}

func readEdit(r *wire.Reader, algorithm Algorithm) (edit element, found bool) {
	edit.end = ReadTime(r)
	switch {
	case edit.end == 0:
		return edit, false
	case algorithm == Log:
		edit.amount = amount{r.Uint(maxUsage), r.Uint(math.MaxUint32)}
	default:
		edit.amount = amount{r.Uint(MaxCount), 1}
		edit.id = string(r.Bytes(MaxIDBytes))
	}
	return edit, r.Err() == nil
}

// SkipEdits reads what AppendEdits wrote, and fails r if that is malformed.
func SkipEdits(r *wire.Reader, algorithm Algorithm) {
	for found := true; found; {
		_, found = readEdit(r, algorithm)
	}
}

// ApplyEdits applies what AppendEdits wrote, with all times shifted, to a state that has been advanced to now.
func (s *State) ApplyEdits(r *wire.Reader, algorithm Algorithm, shift Shift, now Micros) {
	for edit, found := readEdit(r, algorithm); found; edit, found = readEdit(r, algorithm) {
		add(&edit.end, shift.Steady)
		switch {
		case edit.end <= now:
		case algorithm == Log:
			s.log.setEntry(edit.end, edit.amount, now)
		case edit.amount.cost > 0:
			s.pool, _ = s.pool.without([]byte(edit.id), now)
			s.pool = s.pool.with([]byte(edit.id), edit.amount.cost, edit.end, now)
		default:
			// A lease that was renewed to an earlier end is added before its old version is removed.
			if lease := s.pool.findLease(edit.id); lease != nil && lease.to == edit.end {
				s.pool, _ = s.pool.without([]byte(edit.id), now)
			}
		}
	}
}

func (p *pool) findLease(id string) *item {
	if p == nil {
		return nil
	}
	for _, lease := range p.recents() {
		if lease.id == id {
			return lease
		}
	}
	return p.older.find([]byte(id))
}

// setEntry replaces the entry that expires at end. It removes the entry if value.cost is 0, and
// ignores a value that would take the log beyond the totals that a record can hold.
func (l *chargeLog) setEntry(end Micros, value amount, now Micros) {
	if !l.sealed.sum().plus(l.open.amount).plus(value).fits(amount{maxUsage, math.MaxUint32}) {
		return
	}
	holder := l.sealed.firstAfter(end - 1)
	switch {
	case holder != nil:
		l.sealed = l.sealed.remove(holder.to, "")
		if replaced := holder.replaceEntry(end, value).after(now); len(replaced.data) > 0 {
			l.sealed = l.sealed.insert(&item{chunk: replaced})
		}
	case end <= l.open.to:
		l.open = l.open.replaceEntry(end, value)
	case value.cost > 0:
		l.addEntry(end, value)
	}
}

// replaceEntry returns the chunk with value as the entry at end, which is not after c.to.
func (c *chunk) replaceEntry(end Micros, value amount) (replaced chunk) {
	pending := value.cost > 0
	for entryEnd, entry := range c.all() {
		if pending && end <= entryEnd {
			replaced = replaced.with(end, value)
			pending = false
		}
		if entryEnd != end {
			replaced = replaced.with(entryEnd, entry)
		}
	}
	return replaced
}
