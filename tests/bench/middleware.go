//go:build linux

package main

import (
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"time"

	"github.com/limitkv/limitkv/client"
)

// The callers here go through limitkv's Go client. They take only the keys from their streams,
// since the client writes its own calls.

const userPrefix = "user:"

func usualLimit() client.Limit { return client.Token(limit, windowSeconds*time.Second) }

// nextUser returns a prefix followed by the number of the next key.
func (s *stream) nextUser(prefix string) string {
	var number [digits]byte
	putDigits(number[:], s.pickKey())
	return prefix + string(number[:])
}

// clientCaller is one goroutine that calls Check.
type clientCaller struct {
	io.Closer
	client *client.Client
	stream *stream
}

func (c *clientCaller) roundTrip(n int, t *tally) error {
	for range n {
		result, err := c.client.Check(context.Background(), usualLimit().For(c.stream.nextUser(userPrefix)))
		if err != nil {
			return err
		}
		t.count(c.stream.advance(&c.stream.answered), result.Allowed)
	}
	return nil
}

// middlewareCaller hands requests straight to a limited handler, with no HTTP on the wire.
type middlewareCaller struct {
	io.Closer
	stream   *stream
	handler  http.Handler
	request  *http.Request
	response *httptest.ResponseRecorder
	served   bool
	failure  error
}

func newMiddlewareCaller(lk *client.Client, closer io.Closer, s *stream) (caller, error) {
	c := &middlewareCaller{Closer: closer, stream: s, request: httptest.NewRequest(http.MethodGet, "/", nil), response: httptest.NewRecorder()}
	limited, err := lk.Middleware(client.MiddlewareOptions{
		Prefix:          userPrefix,
		Key:             func(*http.Request) string { return s.nextUser("") },
		Limits:          []client.Limit{usualLimit()},
		WhenUnavailable: client.FailClosed,
		// A stall of the machine should cost the row time, as it does the other side, and not end it.
		Timeout: 2 * time.Second,
		OnError: func(_ *http.Request, err error) { c.failure = err },
	})
	if err != nil {
		return nil, err
	}
	c.handler = limited(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { c.served = true }))
	return c, nil
}

func (c *middlewareCaller) roundTrip(n int, t *tally) error {
	for range n {
		// net/http would make the response anyway, so it is reused here and not timed.
		clear(c.response.Header())
		c.served = false
		c.handler.ServeHTTP(c.response, c.request)
		t.count(c.stream.advance(&c.stream.answered), c.served)
	}
	return c.failure
}
