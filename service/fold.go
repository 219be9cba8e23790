package service

import "github.com/limitkv/limitkv/engine/limiter"

// unlimited is the verdict of a policy that has no real limit.
var unlimited = limiter.Result{Allowed: true, Limit: limiter.MaxCount, Remaining: limiter.MaxCount}

// fold gives each of the front end's ops the overall result of its part, and counts it.
func (s *Service) fold(b *Batch) {
	x := &b.expansion
	var end int
	for first := 0; first < len(b.Ops); first = end {
		end = first + limiter.GroupLen(b.Ops[first:])
		if b.Results[first].Status == limiter.Rejected {
			continue
		}
		if result := &b.Results[first]; end == first+1 {
			x.foldPart(&x.parts[first], result)
			if decides(&b.Ops[first]) && result.Status == limiter.OK {
				s.countPart(x, &x.parts[first], result.Allowed)
			}
			continue
		}
		allowed := true
		for i := first; i < end; i++ {
			x.foldPart(&x.parts[i], &b.Results[i])
			allowed = allowed && b.Results[i].Allowed
		}
		for i := first; i < end; i++ {
			if result := &b.Results[i]; result.Allowed && !allowed {
				result.Wait = 0 // A leaky bucket hands out no turn to a denied call.
			}
			if decides(&b.Ops[i]) && b.Results[i].Status == limiter.OK {
				s.countPart(x, &x.parts[i], allowed)
			}
		}
	}
	x.tally.flush()
}

func (x *expansion) foldPart(p *part, into *limiter.Result) {
	switch p.real.to - p.real.from {
	case 0:
		*into = unlimited
	case 1:
		*into = x.Results[p.real.from]
	default:
		*into = limiter.Overall(x.Results[p.real.from:p.real.to])
		if status := x.foldStatus(p.real); status != limiter.OK {
			*into = limiter.Result{Status: status}
		}
	}
	if p.banned != 0 && into.Status == limiter.OK {
		*into = limiter.Result{Wait: p.banned}
	}
}

// foldStatus returns the first failure among the limits in s, or OK. Peeks are not grouped, so each can fail alone.
// Every failure but Uncertain promises that nothing changed, so a failure beside a successful write is Uncertain.
func (x *expansion) foldStatus(s span) limiter.Status {
	failure := limiter.OK
	mayHaveChanged := false
	for i := s.from; i < s.to; i++ {
		status := x.Results[i].Status
		if failure == limiter.OK {
			failure = status
		}
		isWrite := x.Ops[i].Kind != limiter.Peek
		mayHaveChanged = mayHaveChanged || isWrite && (status == limiter.OK || status == limiter.Uncertain)
	}
	if failure != limiter.OK && mayHaveChanged {
		return limiter.Uncertain
	}
	return failure
}

// countPart counts a check's outcome under its policy and labels. allowed is the whole call's verdict.
func (s *Service) countPart(x *expansion, p *part, allowed bool) {
	if p.banned != 0 {
		s.stats.banned.Add(1)
	}
	if p.stats == nil {
		return
	}
	for i := p.real.from; i < p.real.to; i++ {
		x.tally.count(p.stats.limits[x.limitOf[i]], &x.Results[i], allowed)
	}
	wouldDeny := false
	for i := p.shadows.from; i < p.shadows.to && allowed; i++ {
		if result := &x.Results[i]; result.Status == limiter.OK {
			x.tally.count(p.stats.limits[x.limitOf[i]], result, true)
			wouldDeny = wouldDeny || !result.Allowed
		}
	}
	if wouldDeny {
		s.top[MostShadowDenied].record(x.Ops[p.shadows.from].Key, x.now)
	}
}
