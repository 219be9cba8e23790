// Package admission decides which connections the process can afford. All listeners for clients
// share one Pool, so that together they stay within --max-clients, the limit on file descriptors
// and their share of --max-memory. Clients are turned away before the disk, the peers or the
// keys go short of anything.
package admission

import (
	"container/list"
	"fmt"
	"log/slog"
	"math"
	"sync"
	"sync/atomic"
	"time"
)

// Limits is what the process has in all.
type Limits struct {
	// Clients is --max-clients, and Memory is --max-memory in bytes.
	Clients int
	Memory  uint64
	// Descriptors is how many files and sockets the process may have open.
	Descriptors uint64
}

// Pool is the connections of all listeners. It is safe for concurrent use.
type Pool struct {
	// Buffers is the memory that connections hold beyond what they were admitted with.
	Buffers Budget

	maxClients int64
	// maxLingering bounds the sockets that are being refused or closed, and maxProbes those of
	// the monitoring port. Neither kind counts as a client.
	maxLingering, maxProbes int64

	clients, lingering          atomic.Int64
	received, rejected, evicted atomic.Int64

	mu sync.Mutex
	// tickets has a *Ticket for each client that has not been evicted, oldest first.
	tickets list.List
	// ticketBytes is the sum of their sizes, and room is the most that it may be.
	ticketBytes, room int64
	// heldBytes also counts the tickets that have been evicted but not yet released.
	heldBytes int64
	// peakHeldBytes is the maximum of heldBytes since the last TakePeak.
	peakHeldBytes int64
	// peakClients is the maximum of clients since the start.
	peakClients int64
	lastWarning time.Time
}

// NewPool divides the limits. Until SetRoom is called, memory does not bound the number of clients.
func NewPool(limits Limits) (*Pool, error) {
	descriptors := int64(min(limits.Descriptors, math.MaxInt32))
	// A node has about ten files open and a few connections for each peer. The rest of this
	// allowance is for snapshots, backups and peers that are reconnecting.
	forDiskAndPeers := min(64+descriptors/8, 256)
	few := min(descriptors/16, 64)
	p := &Pool{maxLingering: few, maxProbes: few, room: math.MaxInt64}
	p.Buffers.size = int64(limits.Memory / 8)
	p.maxClients = min(int64(limits.Clients), descriptors-forDiskAndPeers-p.maxLingering-p.maxProbes)
	if p.maxClients < 1 {
		return nil, fmt.Errorf("a limit of %d open files leaves none for clients: raise it with ulimit -n", descriptors)
	}
	return p, nil
}

// MaxClients returns --max-clients, or less if there are too few descriptors for that many.
func (p *Pool) MaxClients() int64 { return p.maxClients }

// Clients returns how many connections are being served.
func (p *Pool) Clients() int64 { return p.clients.Load() }

// Received returns how many connections have been admitted since the start.
func (p *Pool) Received() int64 { return p.received.Load() }

// Rejected returns how many connections have been turned away.
func (p *Pool) Rejected() int64 { return p.rejected.Load() }

// Evicted returns how many connections have been closed to make room for keys.
func (p *Pool) Evicted() int64 { return p.evicted.Load() }

// Ticket is one client's place in the pool.
type Ticket struct {
	pool  *Pool
	bytes int64
	evict func()
	// place is nil once the ticket has been evicted. The pool's mutex guards it.
	place *list.Element
}

// Admit returns a ticket for a connection that takes so many bytes while idle, or nil if the
// connection must be turned away. The pool calls evict, at most once and from any goroutine,
// if it needs the memory back. The connection should then close soon.
func (p *Pool) Admit(bytes int, evict func()) *Ticket {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case p.clients.Load() >= p.maxClients:
		p.warn("turning clients away: raise --max-clients, or the limit on open files")
	case int64(bytes) > p.room-p.ticketBytes:
		p.warn("turning clients away: raise --max-memory")
	default:
		t := &Ticket{pool: p, bytes: int64(bytes), evict: evict}
		t.place = p.tickets.PushBack(t)
		p.ticketBytes += t.bytes
		p.heldBytes += t.bytes
		p.peakHeldBytes = max(p.peakHeldBytes, p.heldBytes)
		p.peakClients = max(p.peakClients, p.clients.Add(1))
		p.received.Add(1)
		return t
	}
	p.rejected.Add(1)
	return nil
}

// Release gives the place up. It must be called exactly once, also after an eviction.
func (t *Ticket) Release() {
	t.pool.mu.Lock()
	defer t.pool.mu.Unlock()
	t.unlist()
	t.pool.heldBytes -= t.bytes
	t.pool.clients.Add(-1)
}

func (t *Ticket) unlist() {
	if t.place != nil {
		t.pool.tickets.Remove(t.place)
		t.pool.ticketBytes -= t.bytes
		t.place = nil
	}
}

// SetRoom says how much memory the keys leave for tickets. The newest connections that do not
// fit are evicted, since the oldest are the likeliest to be an application's steady pool.
func (p *Pool) SetRoom(bytes int64) {
	// Going a little over is tolerated, so that noise in the measurement evicts nobody. Eviction
	// then goes a little under, which leaves places for newcomers such as an operator.
	tolerated, target := bytes+bytes/16, bytes-bytes/8
	var surplus []*Ticket
	p.mu.Lock()
	p.room = bytes
	for over := p.ticketBytes > tolerated; over && p.ticketBytes > target; {
		newest := p.tickets.Back().Value.(*Ticket)
		newest.unlist()
		surplus = append(surplus, newest)
		p.warn("closing connections to make room for keys: raise --max-memory")
	}
	p.mu.Unlock()
	p.evicted.Add(int64(len(surplus)))
	for _, t := range surplus {
		t.evict()
	}
}

// Bytes returns all the memory that is set aside for connections now.
func (p *Pool) Bytes() int64 {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.heldBytes + p.Buffers.used.Load()
}

// TakePeak returns an upper bound on Bytes since the previous call, and starts a new period. Unlike
// polling Bytes, it misses nothing when its caller is starved of CPU.
func (p *Pool) TakePeak() int64 {
	p.mu.Lock()
	defer p.mu.Unlock()
	bufferBytes := p.Buffers.used.Load()
	peakBytes := p.peakHeldBytes + max(p.Buffers.peak.Swap(bufferBytes), bufferBytes)
	p.peakHeldBytes = p.heldBytes
	return peakBytes
}

// RetainedBytes estimates the heap that closed connections still occupy: the runtime keeps a
// goroutine's descriptor for reuse and never frees it.
func (p *Pool) RetainedBytes() int64 {
	const bytesPerClosedClient = 576 // Measured: about 550 bytes.
	p.mu.Lock()
	defer p.mu.Unlock()
	return (p.peakClients - p.clients.Load()) * bytesPerClosedClient
}

// Linger asks to keep a socket open without a ticket, for the moment that it takes to refuse a
// client politely or to close cleanly. If ok, the caller calls done after closing the socket.
func (p *Pool) Linger() (done func(), ok bool) {
	done = func() { p.lingering.Add(-1) }
	if p.lingering.Add(1) > p.maxLingering {
		done()
		return nil, false
	}
	return done, true
}

// warn logs at most once a minute. The caller holds the mutex.
func (p *Pool) warn(message string) {
	if time.Since(p.lastWarning) >= time.Minute {
		p.lastWarning = time.Now()
		slog.Warn(message, "clients", p.clients.Load(), "max_clients", p.maxClients)
	}
}
