// Package envoy serves Envoy's RateLimitService, over gRPC (grpc.go) and as JSON (json.go), with
// the answers that envoyproxy/ratelimit gives for the same files.
//
// A call goes through four steps: its message is decoded (request.go), each descriptor is matched
// to a rule and becomes part of an op (plan.go), the service executes the ops (execute.go, quota.go), and
// their results become a reply (reply.go) and metrics (metrics.go).
//
// By default Envoy lets a request through after an error. So whatever an outside caller can bring
// about, such as a huge value or a flood of keys, is never an error: it is counted or denied.
package envoy

import (
	"errors"
	"sync"

	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/service"
)

// The calls that are errors whatever the server's state. Only a wrong configuration makes them.
var (
	errNoDomain      = errors.New("rate limit domain must not be empty")
	errNoDescriptors = errors.New("rate limit descriptor list must not be empty")
)

// Service answers calls by the rules that its Config has at the time. It is safe for concurrent use.
type Service struct {
	limits *service.Service
	config *Config
	calls  sync.Pool
}

// NewService returns a service for a config that has been loaded.
func NewService(limits *service.Service, config *Config) *Service {
	return &Service{limits: limits, config: config}
}

// call is the memory for one call. The reply is valid until the call is released.
type call struct {
	message []byte
	request request
	plan
	reply rls.RateLimitResponse
	// statuses is what the reply's statuses point to.
	statuses []status
	label    []byte
}

// maxKeptBytes is the largest message whose call is used again. A larger one leaves its
// memory to the collector.
const maxKeptBytes = 2 << 10

func (s *Service) newCall() *call {
	if c, ok := s.calls.Get().(*call); ok {
		return c
	}
	return new(call)
}

func (s *Service) release(c *call) {
	if cap(c.message) <= maxKeptBytes {
		s.calls.Put(c)
	}
}

// answer makes the reply to c.message. Its error is a service.StatusError if the call was valid.
func (s *Service) answer(c *call) error {
	err := s.decide(c)
	s.config.countCall(c.reply.OverallCode, err)
	return err
}

func (s *Service) decide(c *call) error {
	if err := c.request.decode(c.message); err != nil {
		return err
	}
	switch {
	case len(c.request.domain) == 0:
		return errNoDomain
	case len(c.request.descriptors) == 0:
		return errNoDescriptors
	}
	if err := c.request.mode.validate(); err != nil {
		return err
	}
	c.startReply()
	loaded := s.config.loaded.Load()
	domain := loaded.Domain(c.request.domain)
	if domain == nil {
		s.config.unknownDomains.Add(1)
		return nil
	}
	if c.request.tooLarge {
		c.denyAll()
		return nil
	}
	hasLimits := c.matchRules(&c.request, domain)
	assignments, nodeStatus := s.readAssignments(hasLimits)
	fits := c.buildCharges(&c.request, domain, assignments)
	if !fits {
		c.denyAll()
		return nil
	}
	allowed, err := s.executePlan(&c.plan, nodeStatus)
	if err != nil {
		return err
	}
	s.finishReply(c, allowed, loaded)
	return nil
}

// readAssignments waits for current assignments only if the request has limits. A request
// without limits is answered immediately, even by a node that has no leader.
func (s *Service) readAssignments(hasLimits bool) (service.Assignments, limiter.Status) {
	if hasLimits {
		return s.limits.AwaitAssignments()
	}
	return s.limits.LocalAssignments(), limiter.OK
}

// executePlan executes the plan's charges and returns the request's decision. It takes more than
// one batch only if some quota groups are exhausted and others are not; see quota.go.
func (s *Service) executePlan(p *plan, nodeStatus limiter.Status) (allowed bool, err error) {
	for {
		groupAllowed, err := s.executePending(p, nodeStatus)
		if err != nil {
			return false, err
		}
		allowed = p.evaluate()
		if groupAllowed || !allowed {
			return allowed, nil
		}
		hasPending := p.scheduleRetry()
		if !hasPending {
			return true, nil
		}
	}
}
