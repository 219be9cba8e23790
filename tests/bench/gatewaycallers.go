//go:build linux

package main

import (
	"bufio"
	"context"
	"fmt"
	"net"
	"net/http"

	common "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
)

// These callers take only the keys from their streams, and make one call at a time.

// envoyCaller shares its connection with the others, as the requests of an Envoy worker do.
type envoyCaller struct {
	*grpc.ClientConn
	stream *stream
}

func connectAsEnvoy(addr string, t *traffic, callers int) (c crowd, err error) {
	conn, err := grpc.NewClient(addr, grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithStaticStreamWindowSize(1<<20), grpc.WithStaticConnWindowSize(1<<20))
	if err != nil {
		return nil, err
	}
	for range callers {
		c = append(c, &envoyCaller{conn, t.stream()})
	}
	return c, nil
}

func (c *envoyCaller) ask(ctx context.Context, key uint64) (passed bool, err error) {
	var value [digits]byte
	putDigits(value[:], key)
	reply, err := rls.NewRateLimitServiceClient(c).ShouldRateLimit(ctx, &rls.RateLimitRequest{
		Domain:      "bench",
		Descriptors: []*common.RateLimitDescriptor{{Entries: []*common.RateLimitDescriptor_Entry{{Key: "user", Value: string(value[:])}}}},
	})
	// A descriptor that matched no rule would pass at far less cost. The empty server sends no statuses.
	if statuses := reply.GetStatuses(); len(statuses) > 0 && statuses[0].CurrentLimit == nil {
		err = fmt.Errorf("no rule matched: %v", reply)
	}
	return reply.GetOverallCode() == rls.RateLimitResponse_OK, err
}

func (c *envoyCaller) roundTrip(n int, t *tally) error {
	for range n {
		passed, err := c.ask(context.Background(), c.stream.pickKey())
		if err != nil {
			return err
		}
		t.count(c.stream.advance(&c.stream.answered), passed)
	}
	return nil
}

// proxyCaller asks as nginx does, on a connection that it keeps open.
type proxyCaller struct {
	net.Conn
	stream  *stream
	in      *bufio.Reader
	request []byte
}

const (
	beforeKey = "GET /check/user/header/X-Api-Key HTTP/1.1\r\nHost: limitkv\r\nX-Forwarded-For: 192.0.2.1\r\nUser-Agent: bench\r\nAccept: */*\r\nX-Api-Key: "
	afterKey  = "\r\n\r\n"
)

func connectAsProxy(addr string, t *traffic, connections int) (c crowd, err error) {
	for range connections {
		conn, err := net.Dial("tcp", addr)
		if err != nil {
			c.close()
			return nil, err
		}
		c = append(c, &proxyCaller{conn, t.stream(), bufio.NewReader(conn), fmt.Appendf(nil, "%s%*s%s", beforeKey, digits, "", afterKey)})
	}
	return c, nil
}

func (c *proxyCaller) roundTrip(n int, t *tally) error {
	for range n {
		putDigits(c.request[len(beforeKey):], c.stream.pickKey())
		if _, err := c.Write(c.request); err != nil {
			return err
		}
		response, err := http.ReadResponse(c.in, nil)
		if err != nil {
			return err
		}
		if err := response.Body.Close(); err != nil {
			return err
		}
		t.count(c.stream.advance(&c.stream.answered), response.StatusCode == http.StatusOK)
	}
	return nil
}
