package forwardauth

import (
	"bytes"
	"context"
	"crypto/tls"
	"log/slog"
	"math"
	"net"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/valyala/fasthttp"

	"github.com/limitkv/limitkv/gateway"
)

const (
	// maxHeaderBytes is twice what nginx accepts by default. Some proxies pass on all of their caller's headers.
	maxHeaderBytes = 64 << 10
	// manyHeaderLines is more than any browser or proxy sends.
	manyHeaderLines = 256
	// connectionBytes is a buffer for the largest headers, a buffer for replies, and a goroutine.
	connectionBytes = maxHeaderBytes + 12<<10
	// tlsBytes is the state of a session, and a buffer for a whole record.
	tlsBytes = 24 << 10
)

// Serve serves HTTP/1.1 until ctx ends, and returns when no request is left. It uses fasthttp, since
// net/http takes as long to send a check's headers as the service takes to decide it.
func (h *Handler) Serve(ctx context.Context, listener net.Listener) error {
	port := h.config.Port
	if port.TLS == nil {
		listener = port.Listen(listener, connectionBytes)
	} else {
		listener = tls.NewListener(port.Listen(listener, connectionBytes+tlsBytes), port.TLS)
	}
	var open connections
	server := h.newServer(open.follow)
	stop := context.AfterFunc(ctx, func() { _ = listener.Close() })
	defer stop()
	err := server.Serve(listener)

	grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), port.Grace)
	defer cancel()
	_ = server.ShutdownWithContext(grace) // What outlasts the grace is callers that are slow to send a request.
	open.closeAll()
	return err
}

func (h *Handler) newServer(follow func(net.Conn, fasthttp.ConnState)) *fasthttp.Server {
	return &fasthttp.Server{
		Handler: func(r *fasthttp.RequestCtx) {
			h.answer(r)
			forget(r)
		},
		ErrorHandler: func(r *fasthttp.RequestCtx, err error) {
			renewWriteDeadline(r)
			h.refuseUnreadable(r, err)
			forget(r)
		},
		ExpectHandler: func(r *fasthttp.RequestCtx) int {
			renewWriteDeadline(r)
			return http.StatusContinue
		},
		HeaderReceived: hurryIfManyLines,
		ConnState:      follow, Concurrency: math.MaxInt32, // The pool bounds the connections.
		ReadBufferSize: maxHeaderBytes, StreamRequestBody: true, DisablePreParseMultipartForm: true,
		ReadTimeout: gateway.Patience, WriteTimeout: gateway.Patience, IdleTimeout: gateway.IdleTime,
		NoDefaultServerHeader: true, NoDefaultContentType: true, CloseOnShutdown: true, LazyRequestTime: true,
		Logger: unquotedLog{},
	}
}

// forget frees the copies of a request. fasthttp would keep the longest that each of its lines has
// ever been, when nobody pays for them any more.
func forget(r *fasthttp.RequestCtx) {
	if chunked := r.Request.Header.ContentLength() == -1; chunked {
		r.SetConnectionClose() // Skipping the rest of its body would copy its trailers.
	}
	r.Request = fasthttp.Request{}
}

// hurryIfManyLines keeps a request from waiting for its body while it holds far more memory than
// it has paid for. Parsed, a short line takes about twenty times its length.
func hurryIfManyLines(header *fasthttp.RequestHeader) (config fasthttp.RequestConfig) {
	if bytes.Count(header.RawHeaders(), []byte("\n")) > manyHeaderLines {
		config.ReadTimeout = time.Nanosecond
	}
	return config
}

// renewWriteDeadline is for fasthttp's own replies, which it would send under the last answer's deadline.
func renewWriteDeadline(r *fasthttp.RequestCtx) {
	_ = r.Conn().SetWriteDeadline(time.Now().Add(gateway.Patience)) // If it fails, so does the reply.
}

// unquotedLog logs fasthttp's errors up to where they quote the request, password and all.
type unquotedLog struct{}

func (unquotedLog) Printf(_ string, args ...any) {
	for _, arg := range args {
		if err, ok := arg.(error); ok {
			cause, _, _ := strings.Cut(err.Error(), `"`)
			slog.Debug("a connection to --check-addr has failed", "error", cause)
		}
	}
}

// connections are those that are being served.
type connections struct {
	all     sync.Map
	serving sync.WaitGroup
}

// follow keeps the set, and has a connection pay for each request until that has been answered.
func (c *connections) follow(socket net.Conn, state fasthttp.ConnState) {
	if secured, ok := socket.(*tls.Conn); ok {
		socket = secured.NetConn()
	}
	switch conn := socket.(*gateway.Conn); state {
	case fasthttp.StateNew:
		c.serving.Add(1)
		c.all.Store(conn, nil)
		conn.Expect()
	case fasthttp.StateIdle:
		conn.Received()
		conn.Expect()
	case fasthttp.StateClosed:
		conn.Received()
		c.all.Delete(conn)
		c.serving.Done()
	}
}

// closeAll returns when no connection is being served.
func (c *connections) closeAll() {
	for conn := range c.all.Range {
		_ = conn.(*gateway.Conn).Close() // It fails only if closed already.
	}
	c.serving.Wait()
}
