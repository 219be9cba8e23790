package engine

import (
	"sync/atomic"
	"unsafe"

	"github.com/limitkv/limitkv/engine/limiter"
)

// This file has all of the engine's unsafe code.

// overflow points to a record's state if that does not fit its word.
type overflow struct{ p unsafe.Pointer }

func (o *overflow) load() statePtr { return statePtr{atomic.LoadPointer(&o.p)} }

func (o *overflow) swap(old, next statePtr) bool {
	return atomic.CompareAndSwapPointer(&o.p, old.p, next.p)
}

// statePtr is what an overflow holds: a pointer to an immutable state, or to a
// transaction that is about to replace one, with flags in its low bits. Its targets are aligned
// and longer than 8 bytes, so a flagged pointer still points into its object and keeps it alive.
type statePtr struct{ p unsafe.Pointer }

const (
	ptrFrozen = 1 << iota
	ptrParity
	ptrPending
	ptrFlags = 1<<iota - 1
)

// newPtr returns a pointer to a copy of s.
func newPtr(s *limiter.State, parity bool) statePtr {
	return statePtr{unsafe.Pointer(s.Compact())}.withParity(parity)
}

// absentPtr stands in the overflow of a record that was moved there while empty.
func absentPtr() statePtr { return statePtr{unsafe.Pointer(limiter.Absent())} }

func pendingPtr(tx *txn) statePtr { return statePtr{unsafe.Add(unsafe.Pointer(tx), ptrPending)} }

func (p statePtr) isNil() bool             { return p.p == nil }
func (p statePtr) frozen() bool            { return uintptr(p.p)&ptrFrozen != 0 }
func (p statePtr) parity() bool            { return uintptr(p.p)&ptrParity != 0 }
func (p statePtr) pending() bool           { return uintptr(p.p)&ptrPending != 0 }
func (p statePtr) freeze() statePtr        { return statePtr{unsafe.Add(p.p, ptrFrozen)} }
func (p statePtr) txn() *txn               { return (*txn)(p.target()) }
func (p statePtr) state() *limiter.Compact { return (*limiter.Compact)(p.target()) }
func (p statePtr) target() unsafe.Pointer  { return unsafe.Add(p.p, -int(uintptr(p.p)&ptrFlags)) }

// withParity returns a pointer to the same state with no other flag.
func (p statePtr) withParity(parity bool) statePtr {
	if parity {
		return statePtr{unsafe.Add(p.target(), ptrParity)}
	}
	return statePtr{p.target()}
}

// firstLine and lastLine return addresses in the cache lines at either end of the state.
func (p statePtr) firstLine() *byte { return (*byte)(p.target()) }
func (p statePtr) lastLine() *byte  { return (*byte)(unsafe.Add(p.target(), p.state().Size()-1)) }

// bytesFrom views an arena from a word on as bytes, for the headers that lie between its words.
func bytesFrom(arena []atomic.Uint64, offset int) []byte {
	return unsafe.Slice(firstByte(&arena[offset]), 8*(len(arena)-offset))
}

func firstByte(w *atomic.Uint64) *byte { return (*byte)(unsafe.Pointer(w)) }

// unshared32 and unshared64 allow plain writes to a table that is not published yet. An atomic
// write would wait for the cache misses of all the writes before it.
func unshared32(p *atomic.Uint32) *uint32 { return (*uint32)(unsafe.Pointer(p)) }
func unshared64(p *atomic.Uint64) *uint64 { return (*uint64)(unsafe.Pointer(p)) }
