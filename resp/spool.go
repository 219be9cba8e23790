package resp

import (
	"bytes"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/limitkv/limitkv/internal/admission"
)

const (
	// maxSpoolBytes holds the replies to a pipeline of about two million checks.
	maxSpoolBytes = 64 << 20
	// stallTimeout is how long a client may take none of its replies before it is dropped.
	stallTimeout = 30 * time.Second
)

// spool is a TCP connection whose writes return at once even if the client is not reading.
// Many clients send a whole pipeline before they read anything, and a server that blocked
// on its replies would deadlock with them. What the socket will not take is queued, and
// sent by a goroutine that lives until the queue is empty. The writer bounds the queue by
// calling waitForRoom.
type spool struct {
	intake
	budget *admission.Budget
	// offer writes what the socket takes of offered, and sets taken. It is a field so that
	// the closure is allocated only once.
	offer   func(fd uintptr) bool
	offered []byte
	taken   int

	// sending is set while the goroutine runs, and stays set if it fails.
	sending  atomic.Bool
	mu       sync.Mutex
	progress sync.Cond
	queue    [][]byte
	queued   int
	err      error
}

func newSpool(conn *net.TCPConn, budget *admission.Budget) (*spool, error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return nil, err
	}
	s := &spool{intake: intake{TCPConn: conn, raw: raw}, budget: budget}
	s.progress.L = &s.mu
	s.offer = func(fd uintptr) bool {
		s.taken = transmit(fd, s.offered) // If it fails for good, so does sendQueue.
		return true
	}
	return s, askForBacklog(raw)
}

// Write is for one goroutine at a time.
func (s *spool) Write(p []byte) (int, error) {
	rest := p
	if !s.sending.Load() {
		s.offered = p
		err := s.raw.Write(s.offer)
		s.offered = nil
		if err != nil || s.taken == len(p) {
			return s.taken, err
		}
		rest = p[s.taken:]
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	if s.err != nil {
		return 0, s.err
	}
	for len(rest) > 0 {
		piece := bytes.Clone(rest[:min(len(rest), maxBufferBytes)])
		s.queue, s.queued, rest = append(s.queue, piece), s.queued+len(piece), rest[len(piece):]
		s.budget.Add(len(piece))
	}
	if !s.sending.Load() {
		s.sending.Store(true)
		go s.sendQueue()
	}
	return len(p), nil
}

// backlog returns how many bytes are queued.
func (s *spool) backlog() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.queued
}

// waitForRoom returns when the queue is empty, or both it and the budget have room for more.
func (s *spool) waitForRoom() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.queued > maxSpoolBytes || s.queued > 0 && !s.budget.Has(admission.Required) {
		s.progress.Wait()
	}
}

// abort makes sending fail, which empties the queue, and has Close discard what the kernel holds.
func (s *spool) abort() {
	_, _ = s.SetLinger(0), s.CloseWrite() // They fail only if the client has gone already.
}

func (s *spool) sendQueue() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for len(s.queue) > 0 {
		piece, err := s.queue[0], s.err
		s.queue[0], s.queue = nil, s.queue[1:]
		if err == nil {
			s.mu.Unlock()
			err = s.send(piece)
			s.mu.Lock()
		}
		s.err, s.queued = err, s.queued-len(piece)
		s.budget.Add(-len(piece))
		s.progress.Broadcast()
	}
	s.queue = nil
	s.sending.Store(s.err != nil)
}

func (s *spool) send(piece []byte) error {
	_ = s.SetWriteDeadline(time.Now().Add(stallTimeout)) // If it fails, so does the write.
	if _, err := s.TCPConn.Write(piece); err != nil {
		_ = s.CloseRead() // Wakes the reader. Close would wait for it, and it may be waiting here.
		return err
	}
	return s.SetWriteDeadline(time.Time{})
}

// wait returns when the queue has been sent, or given up.
func (s *spool) wait() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.queued > 0 {
		s.progress.Wait()
	}
}
