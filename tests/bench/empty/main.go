// Empty serves ShouldRateLimit or HTTP with a handler that does nothing. The benchmark compares
// limitkv's gateways with it.
package main

import (
	"context"
	"flag"
	"log"
	"net"
	"net/http"
	"runtime/debug"

	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/grpc"

	"github.com/limitkv/limitkv/gateway/envoy"
)

type allowAll struct{}

func (allowAll) ShouldRateLimit(context.Context, *rls.RateLimitRequest) (*rls.RateLimitResponse, error) {
	return &rls.RateLimitResponse{OverallCode: rls.RateLimitResponse_OK}, nil
}

func main() {
	addr, useGRPC := flag.String("addr", "", "where to listen"), flag.Bool("grpc", false, "serve gRPC instead of HTTP")
	flag.String("data-dir", "", "unused, but every server of the testbed is given one")
	flag.Parse()
	// This allows the 16 MiB of garbage that limitkv allows a small heap.
	debug.SetGCPercent(400)
	listener, err := net.Listen("tcp", *addr)
	if err != nil {
		log.Fatal(err)
	}
	if *useGRPC {
		server := grpc.NewServer(envoy.Tuning()...)
		rls.RegisterRateLimitServiceServer(server, allowAll{})
		log.Fatal(server.Serve(listener))
	}
	log.Fatal(http.Serve(listener, http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})))
}
