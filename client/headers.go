package client

import (
	"slices"
	"strconv"
	"time"

	"github.com/limitkv/limitkv/internal/httplimit"
)

// A request's own limits are reported from their five integers. Only a policy needs DETAILS, whose
// reply takes several times as long to read.

// appendReport adds what the IETF headers say of a limit that the request brought itself.
func appendReport(reports []httplimit.Limit, l *Limit, r Result) []httplimit.Limit {
	return httplimit.AppendDistinct(reports, httplimit.Limit{
		Label: l.label(), Allowed: r.Allowed, Quota: l.Count, Window: l.usualLength(), Remaining: r.Remaining, Next: l.next(r),
	})
}

// appendDetailedReports adds the limits of a reply to DETAILS.
func appendDetailedReports(reports []httplimit.Limit, limits []LimitResult, charges []Charge) []httplimit.Limit {
	for i := range limits {
		l := &limits[i]
		label := l.Label
		if l.Policy == "" {
			// The replies for the request's own limits are in the order of their charges.
			if own := slices.IndexFunc(charges, func(c Charge) bool { return !c.byPolicy && c.key == l.Key }); own >= 0 {
				label, charges = charges[own].limit.label(), charges[own+1:]
			}
		}
		if !l.Shadow {
			reports = httplimit.AppendDistinct(reports, httplimit.Limit{
				Label: label, Allowed: l.Allowed, Quota: l.Quota, Window: l.WindowLength, Remaining: l.Remaining, Next: l.Next,
			})
		}
	}
	return reports
}

// label returns the limit's Label, or else its window, as in "60s" or "month".
func (l *Limit) label() string {
	switch {
	case l.Label != "":
		return l.Label
	case l.Period != "":
		return string(l.Period)
	}
	return strconv.FormatFloat(l.Window.Seconds(), 'f', -1, 64) + "s"
}

// usualLength returns the length of a window, or 0 for months and years, which have none.
func (l *Limit) usualLength() time.Duration {
	switch l.Period {
	case Day:
		return 24 * time.Hour
	case Week:
		return 7 * 24 * time.Hour
	}
	return l.Window
}

// next is the next_ms of DETAILS, worked out from a result.
func (l *Limit) next(r Result) time.Duration {
	switch {
	case !r.Allowed:
		return r.Wait
	case l.Algorithm != TokenBucket && l.Algorithm != LeakyBucket || r.Remaining == r.Limit || l.Count == 0:
		return r.Reset
	}
	// The bucket is full again that many tokens after the next one.
	later := float64(r.Limit-r.Remaining-1) * float64(l.usualLength()) / float64(l.Count)
	return max(1, (r.Reset - time.Duration(later)).Truncate(time.Millisecond))
}
