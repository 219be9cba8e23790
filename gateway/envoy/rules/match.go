package rules

import (
	"bytes"
	"cmp"
)

// Entry is one key and value of a descriptor. Neither need be valid UTF-8.
type Entry struct{ Key, Value []byte }

// node is one item of a descriptors list.
type node struct {
	key, value string
	// pieces is a wildcard's value, split at each star.
	pieces [][]byte
	// namePieces is nil unless the key has a star. It is then the joined name, split at each star.
	namePieces [][]byte
	// rule is nil if the item has no rate_limit.
	rule *Rule
	// children is the item's own list, by joined name.
	children map[string]*node
	// nextWithName links the items of one list that have the same joined name, such as a_b and a=b.
	nextWithName *node
	// wildcards has the children with a star in their key or value, in the order of the file.
	wildcards []*node

	shareThreshold, valueToMetric bool
}

// joinName returns KEY_VALUE, or KEY if the item has no value. envoyproxy/ratelimit identifies items
// and entries by this name alone, so files exist that put the value, or a wildcard, in the key.
func (n *node) joinName() string {
	if n.value == "" {
		return n.key
	}
	return n.key + "_" + n.value
}

// Match returns the rule for a descriptor, or nil. Each entry takes the best item at its level,
// with no backtracking, and the rule must be on the last entry's item.
func (d *Domain) Match(entries []Entry) *Rule {
	n := &d.root
	for i := range entries {
		if n = n.findChild(&entries[i]); n == nil {
			return nil
		}
	}
	return n.rule
}

// findChild prefers the exact joined name, then the first wildcard that fits, and then the bare key.
func (n *node) findChild(e *Entry) *node {
	var buffer [256]byte
	name := append(append(append(buffer[:0], e.Key...), '_'), e.Value...)
	if first := n.children[string(name)]; first != nil {
		return cmp.Or(first.findByKey(e.Key), first)
	}
	for _, wildcard := range n.wildcards {
		if wildcard.namePieces != nil && fits(name, wildcard.namePieces) ||
			wildcard.pieces != nil && wildcard.key == string(e.Key) && fits(e.Value, wildcard.pieces) {
			return wildcard
		}
	}
	return n.children[string(e.Key)].findByKey(e.Key)
}

// findByKey returns the item with key among n and those linked to it, or nil. n may be nil.
func (n *node) findByKey(key []byte) *node {
	for n != nil && n.key != string(key) {
		n = n.nextWithName
	}
	return n
}

// fits reports whether value is the pieces, of which there are at least two, with anything between them.
func fits(value []byte, pieces [][]byte) bool {
	rest, found := bytes.CutPrefix(value, pieces[0])
	last := len(pieces) - 1
	for i := 1; found && i < last; i++ {
		_, rest, found = bytes.Cut(rest, pieces[i])
	}
	return found && bytes.HasSuffix(rest, pieces[last])
}

// add puts an item in the node's list, unless that has one with the same key and value.
func (n *node) add(child *node) (added bool) {
	if n.children == nil {
		n.children = map[string]*node{}
	}
	name := child.joinName()
	if n.children[name].findByKey([]byte(child.key)) != nil {
		return false
	}
	child.nextWithName = n.children[name]
	n.children[name] = child
	if child.pieces != nil || child.namePieces != nil {
		n.wildcards = append(n.wildcards, child)
	}
	return true
}
