package client

import (
	"encoding/base64"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"strconv"
	"sync/atomic"
	"time"
)

const (
	// autoIDBytes is the size of the ID of an ordinary check, which nobody sees, and which the server
	// stores. An ID matters only among those that one limiter remembers. Even at a million calls a
	// second on one limiter, 80 random bits would collide once in a thousand years.
	autoIDBytes = 10
	// textIDBytes random bytes make an ID for an application to handle.
	textIDBytes = 12
)

// NewID returns a random ID for CheckOnce or a Lease.
func NewID() string {
	return base64.RawURLEncoding.EncodeToString(randomize(make([]byte, textIDBytes)))
}

// randomize fills an ID of 8 to 16 bytes, and returns it.
func randomize(id []byte) []byte {
	binary.LittleEndian.PutUint64(id, rand.Uint64())
	binary.LittleEndian.PutUint64(id[len(id)-8:], rand.Uint64())
	return id
}

// guardedID is an ID as an argument. go-redis marshals it each time it sends the command,
// so it can count the copies, and refuse one that the server might no longer recognize.
type guardedID struct {
	text []byte
	// retrying is how long after the first copy another may be sent.
	retrying time.Duration

	// The middleware reads these while go-redis may still be sending.
	sends     atomic.Int32
	firstSent atomic.Int64
}

// countedID is for a command that is harmless to repeat, so it is never too late for a copy.
func countedID(text string) *guardedID { return &guardedID{text: []byte(text), retrying: maxKeep} }

var errTooLate = errors.New("no reply, and too late to resend without the risk of charging twice")

// MarshalBinary implements encoding.BinaryMarshaler.
func (id *guardedID) MarshalBinary() ([]byte, error) {
	if now := uptime(); id.sends.Load() == 0 {
		id.firstSent.Store(int64(now))
	} else if now-time.Duration(id.firstSent.Load()) > id.retrying {
		return nil, errTooLate
	}
	id.sends.Add(1)
	return id.text, nil
}

// String is for hooks that log commands.
func (id *guardedID) String() string { return strconv.QuoteToASCII(string(id.text)) }

// age is the time since the first copy was sent, or 0 if none was.
func (id *guardedID) age() time.Duration {
	if id.sends.Load() == 0 {
		return 0
	}
	return uptime() - time.Duration(id.firstSent.Load())
}

var started = time.Now()

// uptime is a monotonic time that fits an atomic.
func uptime() time.Duration { return time.Since(started) }
