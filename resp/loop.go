package resp

import (
	"errors"
	"os"
	"time"
)

// tidyAfter is how soon after any input a connection gives back what it has borrowed. It then
// also reads the socket even if that seems drained, since a reset that came right behind the
// input may have gone unseen.
const tidyAfter = 5 * time.Second

// serve reads and answers until the connection is to be closed.
func (c *Conn) serve() {
	c.in, c.deadlineStale = make([]byte, 0, minBufferBytes), true
	poll := c.spool.poller(c.onReadable)
	for !c.quit {
		if c.deadlineStale {
			c.setDeadline()
		}
		if err := poll(); err != nil {
			c.turn(err)
		}
	}
	c.busy.Store(false)
	c.server.Pool.Buffers.Add(-c.borrowed)
}

// onReadable takes turns until the input is used up. It returns true to end the poll, if serve
// has something to do first. It also does so between the reads of a long input, because only a
// new poll looks at the deadline.
func (c *Conn) onReadable() (endPoll bool) {
	for {
		err := c.read()
		if errors.Is(err, errDrained) {
			c.busy.Store(false)
			return false
		}
		if connected := c.passHold(); !connected {
			c.quit = true
			return true
		}
		c.turn(err)
		if c.quit || c.deadlineStale || !c.spool.drained {
			return true
		}
		// The socket is empty, but TLS may still have input in its own buffer.
		c.spool.skipReads = true
	}
}

func (c *Conn) read() error {
	n, err := c.stream.Read(c.in[len(c.in):cap(c.in)])
	c.in = c.in[:len(c.in)+n]
	if n > 0 && errors.Is(err, errDrained) {
		return nil
	}
	return err
}

// turn answers the input after a read that ended in err, and prepares for the next.
func (c *Conn) turn(err error) {
	filled := len(c.in) == cap(c.in)
	c.runTurn(filled)
	c.send()
	c.trimOutput()
	if active := err == nil; active != c.active {
		c.active, c.deadlineStale = active, true
	}
	closing := c.closing()
	switch {
	case errors.Is(err, os.ErrDeadlineExceeded):
		c.quit = c.quit || closing || !c.session.Trusted() && time.Since(c.opened) >= authTimeout
		c.shrink()
		c.deadlineStale = true
	case err != nil:
		c.quit = true
	case closing && !filled && len(c.in) == 0:
		// This is the end of a pipeline, so a client that resends after it repeats no charge.
		c.quit = true
	default:
		size := cap(c.in)
		c.fitInput(filled)
		c.deadlineStale = c.deadlineStale || closing || cap(c.in) > size
	}
}

// runCommands runs the complete commands in the input, and leaves their replies in Out.
func (c *Conn) runCommands(more bool) {
	rest := c.in
	var err error
	for !c.quit && len(rest) > 0 {
		limits := strangerLimits
		if c.session.Trusted() {
			limits = trustedLimits
		}
		var args [][]byte
		var size int
		args, size, err = c.parser.next(rest, limits)
		if size == 0 || err != nil {
			break
		}
		mayRepeat := c.repeats.follow(rest, size, args)
		if len(args) > 0 {
			c.session.Command(args)
		}
		if mayRepeat {
			c.session.Repeat(&c.repeats)
		}
		rest = c.repeats.rest
		c.SendIfLarge()
	}
	c.session.Flush(more || len(rest) > 0)
	if err != nil {
		c.fail(err)
	}
	if len(rest) < len(c.in) {
		c.in = c.in[:copy(c.in, rest)]
	}
}

// setDeadline makes the next read end when the connection has something else to do. It may
// overwrite the deadline of a Wake or a shutdown, so it then looks for the reasons for those.
func (c *Conn) setDeadline() {
	c.deadlineStale = false
	var deadline time.Time
	if !c.session.Trusted() {
		deadline = c.opened.Add(authTimeout)
	} else if c.active || c.borrowed > 0 {
		deadline = time.Now().Add(tidyAfter)
	}
	_ = c.spool.SetReadDeadline(deadline) // If it fails, so does the read.
	if c.closing() {
		c.linger()
	}
	c.session.Flush(true)
	c.send()
}
