// Package secret holds passwords and secrets that can be rotated while the server runs.
package secret

import (
	"crypto/sha256"
	"crypto/subtle"
	"sync/atomic"
)

// Set is the values of one secret: all are accepted, and the first is the one to use. It
// is safe for concurrent use. A nil or zero Set is empty, and accepts nothing.
type Set struct{ values atomic.Pointer[[]string] }

// NewSet returns a set of the given values.
func NewSet(values ...string) *Set {
	s := &Set{}
	s.Replace(values)
	return s
}

// Replace changes all the values at once. The set keeps the slice.
func (s *Set) Replace(values []string) { s.values.Store(&values) }

// Values returns the current values, which the caller must not change.
func (s *Set) Values() []string {
	if s == nil || s.values.Load() == nil {
		return nil
	}
	return *s.values.Load()
}

// Empty reports whether the secret is not configured.
func (s *Set) Empty() bool { return len(s.Values()) == 0 }

// Accepts compares hashes, so that not even a value's length shows in the time it takes.
func (s *Set) Accepts(given []byte) bool {
	hash, matches := sha256.Sum256(given), 0
	for _, value := range s.Values() {
		known := sha256.Sum256([]byte(value))
		matches |= subtle.ConstantTimeCompare(hash[:], known[:])
	}
	return matches == 1
}
