package service

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"log/slog"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/engine/policy"
)

// Loading a million assignments must not write a million lines, so each class of write has a rate limit. The classes
// are separate so that frequent writes, such as an application's adjustments, cannot suppress the lines of rare ones.
const (
	auditPerSecond = 20
	auditBurst     = 200
)

// auditLog records who made each administrative write.
type auditLog struct {
	// policies limits Set and Delete; keys assignments, bans and clears; resets and adjustments their own ops.
	policies, keys, resets, adjustments *rate.Limiter
	skipped                             atomic.Int64
}

func newAuditLog() *auditLog {
	newLimiter := func() *rate.Limiter { return rate.NewLimiter(auditPerSecond, auditBurst) }
	return &auditLog{policies: newLimiter(), keys: newLimiter(), resets: newLimiter(), adjustments: newLimiter()}
}

func isAudited(kind limiter.Kind) bool {
	const auditedKinds = 1<<limiter.Configure | 1<<limiter.Clear | 1<<limiter.Reset | 1<<limiter.Adjust
	return auditedKinds>>kind&uint32(1) != 0
}

// Audit logs an administrative write that is not part of a Batch, such as a membership change. A write that returned
// err is logged too, because it may have taken effect. These lines are not rate-limited.
func (s *Service) Audit(caller, action string, err error, details ...slog.Attr) {
	attributes := append([]slog.Attr{slog.String("caller", caller), slog.String("action", action)}, details...)
	if err != nil {
		attributes = append(attributes, slog.String("error", err.Error()))
	}
	slog.LogAttrs(context.Background(), slog.LevelInfo, "audit", attributes...)
}

// fingerprint stands for a key in the log, since keys are often secrets. Whoever knows the key
// can find its lines.
func fingerprint(key []byte) string {
	sum := sha256.Sum256(key)
	return hex.EncodeToString(sum[:8])
}

// record logs those of a batch's ops that changed something, or may have.
func (a *auditLog) record(b *Batch) {
	now := time.Now()
	for i := range b.Ops {
		op, result := &b.Ops[i], &b.Results[i]
		// A gateway's refunds have no Caller: they are traffic, not administration.
		if !isAudited(op.Kind) || op.Kind == limiter.Adjust && b.Caller == "" {
			continue
		}
		// The Allowed of an adjustment is that of a peek after it.
		changed := result.Allowed || op.Kind == limiter.Adjust && result.Status == limiter.OK
		if !changed && result.Status != limiter.Uncertain {
			continue
		}
		var change policy.Change
		allowance := a.keys
		switch op.Kind {
		case limiter.Reset:
			allowance = a.resets
		case limiter.Adjust:
			allowance = a.adjustments
		case limiter.Configure:
			change, _ = policy.Decode(op.Change) // It was valid when it was added.
			if !change.HasKey() {
				allowance = a.policies
			}
		}
		if !allowance.AllowN(now, 1) {
			a.skipped.Add(1)
			continue
		}
		attributes := []slog.Attr{slog.String("caller", b.Caller)}
		if op.Kind == limiter.Configure {
			attributes = append(attributes, changeAttributes(&change)...)
		} else {
			attributes = append(attributes, b.getUsageAttributes(op)...)
		}
		if result.Status == limiter.Uncertain {
			attributes = append(attributes, slog.Bool("uncertain", true))
		}
		slog.LogAttrs(context.Background(), slog.LevelInfo, "audit", attributes...)
	}
}

// getUsageAttributes describes a Reset, a Clear or an Adjust.
func (b *Batch) getUsageAttributes(op *limiter.Op) []slog.Attr {
	key := slog.String("key_sha256", fingerprint(op.Key))
	if op.Kind == limiter.Reset {
		return []slog.Attr{slog.String("action", "reset"), key}
	}
	attributes := []slog.Attr{slog.String("action", "clear"), key}
	if request := b.policyRequest(op); request == nil {
		attributes = append(attributes, slog.String("rule", ruleIDOf(&op.Rule).withAnyLimit().String()))
	} else if b.isLabelled(op) {
		attributes = append(attributes, slog.String("label", string(request.Label)))
	}
	if op.Kind == limiter.Adjust {
		amount := int64(op.Cost)
		if op.Refund {
			amount = -amount
		}
		attributes[0] = slog.String("action", "adjust")
		attributes = append(attributes, slog.Int64("by", amount))
	}
	return attributes
}

func changeAttributes(c *policy.Change) []slog.Attr {
	attributes := []slog.Attr{slog.String("action", c.Verb.String())}
	if c.HasKey() {
		attributes = append(attributes, slog.String("key_sha256", fingerprint(c.Key)), slog.Bool("prefix", c.Prefix))
	}
	if c.Network.IsValid() {
		attributes = append(attributes, slog.String("cidr", c.Network.String()))
	}
	if c.Policy.Name != "" {
		attributes = append(attributes, slog.String("policy", c.Policy.Name))
	}
	for i := range c.Policy.Limits {
		l := &c.Policy.Limits[i]
		attributes = append(attributes, slog.String("limit."+l.Label, FormatLimit(l)))
	}
	for _, o := range c.Overrides {
		attributes = append(attributes, slog.Uint64("limit."+o.Label, o.Count))
		if o.Burst != 0 {
			attributes = append(attributes, slog.Uint64("burst."+o.Label, o.Burst))
		}
	}
	if c.From != 0 {
		attributes = append(attributes, slog.String("from", c.From.String()))
	} else if c.Verb == policy.Assign && !c.KeepFrom && (c.For == 0 || c.NoFrom) {
		attributes = append(attributes, slog.String("from", "none"))
	}
	if c.Verb == policy.Set && !c.KeepUsage {
		attributes = append(attributes, slog.Bool("reset_usage", true))
	}
	if c.For != 0 {
		attributes = append(attributes, slog.String("for", FormatDuration(c.For)))
	}
	if c.Temporary {
		attributes = append(attributes, slog.Bool("temporary_only", true))
	}
	return attributes
}

// reportSkipped says how many lines the rate cap has left out since the last call.
func (a *auditLog) reportSkipped() {
	if skipped := a.skipped.Swap(0); skipped > 0 {
		slog.Info("audit", "action", "skipped", "changes", skipped)
	}
}
