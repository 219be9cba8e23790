package client_test

import (
	"bufio"
	"context"
	"io"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/redcon"

	"github.com/limitkv/limitkv/client"
)

// fault is what a proxy does to one limiter command.
type fault struct {
	// refuse is an error to reply with instead of forwarding the command.
	refuse string
	// The others act on the server's reply: hold runs before it goes any further, drop
	// closes the connection instead, and replace is an error to send in its place.
	hold    func()
	drop    bool
	replace string
}

var (
	dropped   = fault{drop: true}
	uncertain = fault{replace: "UNCERTAIN the call may or may not have been charged"}
	noLeader  = fault{refuse: "NOLEADER no quorum"}
)

// silence holds a reply until the test ends.
func silence(t *testing.T) fault { return fault{hold: func() { <-t.Context().Done() }} }

// proxy stands before the shared server, records the limiter commands and injects faults.
type proxy struct {
	addr string

	mu       sync.Mutex
	script   []fault
	usual    fault
	commands [][]string
}

func newProxy(t *testing.T) *proxy {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	p := &proxy{addr: listener.Addr().String()}
	var running sync.WaitGroup
	t.Cleanup(func() {
		_ = listener.Close()
		running.Wait()
	})
	running.Go(func() {
		for {
			front, err := listener.Accept()
			if err != nil {
				return
			}
			context.AfterFunc(t.Context(), func() { _ = front.Close() })
			running.Go(func() { p.serve(front, &running) })
		}
	})
	return p
}

func (p *proxy) dial(ctx context.Context, _, _ string) (net.Conn, error) {
	return new(net.Dialer).DialContext(ctx, "tcp", p.addr)
}

func (p *proxy) client(t *testing.T, options redis.Options) *client.Client {
	options.Addr = p.addr
	return over(t, redis.NewClient(&options))
}

// inject forgets the commands so far, and applies one fault to each of the next.
func (p *proxy) inject(faults ...fault) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.script, p.commands = faults, nil
}

// always sets the fault for when the injected ones have run out.
func (p *proxy) always(f fault) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.usual = f
}

func (p *proxy) seen() [][]string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.commands)
}

func (p *proxy) faultFor(args [][]byte) (f fault) {
	var words []string
	for _, arg := range args {
		words = append(words, string(arg))
	}
	if !strings.HasPrefix(words[0], "rl.") && words[0] != "cl.throttle" && words[0] != "del" {
		return f
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.commands = append(p.commands, words)
	if len(p.script) == 0 {
		return p.usual
	}
	f, p.script = p.script[0], p.script[1:]
	return f
}

// serve passes commands on one at a time, so that each fault hits its own reply even in a pipeline.
func (p *proxy) serve(front net.Conn, running *sync.WaitGroup) {
	defer front.Close()
	back, err := net.Dial("tcp", addr)
	if err != nil {
		return
	}
	defer back.Close()
	replies := bufio.NewReader(back)
	for commands := redcon.NewReader(bufio.NewReader(front)); ; {
		command, err := commands.ReadCommand()
		if err != nil {
			return
		}
		f := p.faultFor(command.Args)
		if f.refuse != "" {
			_, _ = front.Write(redcon.AppendError(nil, f.refuse))
			continue
		}
		_, _ = back.Write(command.Raw) // The next read reports a broken connection.
		if string(command.Args[0]) == "subscribe" {
			running.Go(func() { _, _ = io.Copy(front, replies) })
			_, _ = io.Copy(back, front)
			return
		}
		reply, err := appendReply(nil, replies)
		if f.hold != nil {
			f.hold()
		}
		if err != nil || f.drop {
			return
		}
		if f.replace != "" {
			reply = redcon.AppendError(nil, f.replace)
		}
		_, _ = front.Write(reply)
	}
}

// appendReply reads one whole reply, in RESP2 or RESP3.
func appendReply(reply []byte, from *bufio.Reader) ([]byte, error) {
	line, err := from.ReadString('\n')
	if err != nil {
		return nil, err
	}
	reply = append(reply, line...)
	n, _ := strconv.Atoi(strings.TrimSpace(line[1:]))
	switch kind := line[0]; {
	case (kind == '$' || kind == '=') && n >= 0:
		text := make([]byte, n+len("\r\n"))
		_, err = io.ReadFull(from, text)
		return append(reply, text...), err
	case kind == '%':
		n *= 2
	case kind != '*' && kind != '~':
		n = 0
	}
	for ; n > 0 && err == nil; n-- {
		reply, err = appendReply(reply, from)
	}
	return reply, err
}
