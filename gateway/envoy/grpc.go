package envoy

import (
	"context"
	"errors"
	"net"
	"slices"
	"time"

	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/encoding"
	protocodec "google.golang.org/grpc/encoding/proto"
	health "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	grpcstatus "google.golang.org/grpc/status"

	"github.com/limitkv/limitkv/gateway"
	"github.com/limitkv/limitkv/internal/admission"
)

const (
	// maxMessageBytes holds 64 values as large as all the headers that Envoy accepts by default.
	maxMessageBytes = 4 << 20
	// maxHeaderBytes leaves room for a password and tracing headers.
	maxHeaderBytes = 64 << 10
	// maxStreams is the calls in flight on a connection, and as many as Envoy allows a cluster by default.
	maxStreams = 1024
	// streamWorkers are goroutines that keep their grown stacks from call to call. When all are
	// busy, a call gets a new one.
	streamWorkers = 128
	// windowBytes is fixed, since measuring the link for a better size costs a ping for each burst of calls.
	windowBytes = 1 << 20

	// connectionBytes is two buffers of 32 KiB, three goroutines and the header tables.
	connectionBytes = 96 << 10
	// callBytes is the stack and the state of a call in flight.
	callBytes = 16 << 10
)

// Tuning returns the options that make grpc-go cheap for small calls.
func Tuning() []grpc.ServerOption {
	return []grpc.ServerOption{
		grpc.NumStreamWorkers(streamWorkers), grpc.StaticStreamWindowSize(windowBytes), grpc.StaticConnWindowSize(windowBytes),
	}
}

// Serve serves gRPC until ctx ends, and returns when no call is left.
func (s *Service) Serve(ctx context.Context, listener net.Listener, port *gateway.Port) error {
	security := insecure.NewCredentials()
	if port.TLS != nil {
		security = credentials.NewTLS(port.TLS)
	}
	server := grpc.NewServer(append(Tuning(),
		grpc.Creds(connCredentials{security}),
		grpc.ForceServerCodecV2(codec{encoding.GetCodecV2(protocodec.Name)}),
		grpc.MaxRecvMsgSize(maxMessageBytes), grpc.MaxHeaderListSize(maxHeaderBytes), grpc.MaxConcurrentStreams(maxStreams),
		grpc.ConnectionTimeout(gateway.Patience),
		grpc.KeepaliveParams(keepalive.ServerParameters{MaxConnectionIdle: gateway.IdleTime, Time: time.Minute, Timeout: gateway.Patience}),
		// By default a server hangs up on a caller that pings more often than every five minutes.
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: time.Second, PermitWithoutStream: true}),
		grpc.WaitForHandlers(true),
	)...)
	h := &grpcHandler{Service: s, port: port, stopping: ctx}
	register(server, &rls.RateLimitService_ServiceDesc, "ShouldRateLimit", h.shouldRateLimit)
	register(server, &health.Health_ServiceDesc, "Check", h.checkHealth)

	failed := make(chan error, 1)
	go func() { failed <- server.Serve(port.Listen(listener, connectionBytes)) }()
	select {
	case err := <-failed:
		server.Stop()
		return err
	case <-ctx.Done():
	}
	defer time.AfterFunc(port.Grace, server.Stop).Stop()
	server.GracefulStop()
	if err := <-failed; !errors.Is(err, grpc.ErrServerStopped) {
		return err
	}
	return nil
}

// register serves one unary method of a service. Unlike a generated handler, this one runs before
// the message is read, so it can check the password and account for the memory first.
func register(server *grpc.Server, service *grpc.ServiceDesc, method string, handle func(grpc.ServerStream) error) {
	server.RegisterService(&grpc.ServiceDesc{
		ServiceName: service.ServiceName, Metadata: service.Metadata,
		Streams: []grpc.StreamDesc{{StreamName: method, Handler: func(_ any, stream grpc.ServerStream) error { return handle(stream) }}},
	}, nil)
}

type grpcHandler struct {
	*Service
	port     *gateway.Port
	stopping context.Context
}

func (h *grpcHandler) shouldRateLimit(stream grpc.ServerStream) error {
	if !h.authorized(stream.Context()) {
		return grpcstatus.Error(codes.Unauthenticated, "send the password as authorization: Bearer, or as x-limitkv-password")
	}
	admitted := h.port.Pool.Buffers.Take(callBytes, admission.Everyday)
	if !admitted {
		h.config.countCall(codeOverLimit, nil)
		return stream.SendMsg(&rls.RateLimitResponse{OverallCode: codeOverLimit})
	}
	defer h.port.Pool.Buffers.Add(-callBytes)
	c := h.newCall()
	defer h.release(c)
	if err := receive(stream, c); err != nil {
		return err
	}
	err := h.answer(c)
	switch {
	case err == nil:
		// This encodes the reply before it returns.
		return stream.SendMsg(&c.reply)
	case isUndecided(err):
		return grpcstatus.Error(codes.Unavailable, err.Error())
	default:
		return grpcstatus.Error(codes.InvalidArgument, err.Error())
	}
}

func (h *grpcHandler) authorized(ctx context.Context) bool {
	return h.port.Password.Empty() ||
		h.port.Authorized(metadata.ValueFromIncomingContext(ctx, "authorization"), metadata.ValueFromIncomingContext(ctx, "x-limitkv-password"))
}

// checkHealth answers as /readyz does, for the server, the service, and envoyproxy/ratelimit's name for it.
func (h *grpcHandler) checkHealth(stream grpc.ServerStream) error {
	// Anybody may call this, so it must neither use up the memory that other calls need nor hold any for long.
	defer time.AfterFunc(gateway.Patience, func() { _ = connOf(stream).Close() }).Stop() // It may be closed already.
	admitted := h.port.Pool.Buffers.Take(callBytes, admission.Efficient)
	if !admitted {
		return grpcstatus.Error(codes.ResourceExhausted, "no memory for more calls")
	}
	defer h.port.Pool.Buffers.Add(-callBytes)
	var request health.HealthCheckRequest
	if err := receive(stream, &request); err != nil {
		return err
	}
	if !slices.Contains([]string{"", "ratelimit", rls.RateLimitService_ServiceDesc.ServiceName}, request.Service) {
		return grpcstatus.Error(codes.NotFound, "unknown service")
	}
	if h.limits.Status().Ready && h.stopping.Err() == nil {
		return stream.SendMsg(&health.HealthCheckResponse{Status: health.HealthCheckResponse_SERVING})
	}
	return stream.SendMsg(&health.HealthCheckResponse{Status: health.HealthCheckResponse_NOT_SERVING})
}

// receive reads a call's message, with its connection paying for the buffers meanwhile.
func receive[Message *call | *health.HealthCheckRequest](stream grpc.ServerStream, into Message) error {
	conn := connOf(stream)
	conn.Expect()
	defer conn.Received()
	return stream.RecvMsg(into)
}

func connOf(stream grpc.ServerStream) *gateway.Conn {
	caller, _ := peer.FromContext(stream.Context()) // A server's stream always has one.
	return caller.AuthInfo.(connInfo).conn
}

// connCredentials hands each call its connection, as part of what the handshake found out.
type connCredentials struct {
	credentials.TransportCredentials
}

type connInfo struct {
	credentials.AuthInfo
	conn *gateway.Conn
}

func (c connCredentials) ServerHandshake(raw net.Conn) (net.Conn, credentials.AuthInfo, error) {
	conn, info, err := c.TransportCredentials.ServerHandshake(raw)
	return conn, connInfo{info, raw.(*gateway.Conn)}, err
}

// codec leaves a RateLimitRequest for request.go to decode, and is otherwise the usual one.
type codec struct{ encoding.CodecV2 }

func (c codec) Unmarshal(data mem.BufferSlice, into any) error {
	call, ok := into.(*call)
	if !ok {
		return c.CodecV2.Unmarshal(data, into)
	}
	call.message = slices.Grow(call.message[:0], data.Len())[:data.Len()]
	data.CopyTo(call.message)
	return nil
}
