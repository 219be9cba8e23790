package client

import (
	"errors"
	"net/http"
	"slices"
	"time"

	"github.com/felixge/httpsnoop"
)

// To count only some responses, the middleware charges every request before it is served, and
// settles the others at 0 afterwards. Charging only afterwards would let any number of concurrent
// guesses through. Settling refunds that very charge, and only as far as it still counts, where
// adjusting could take off someone else's from a later window.

// DefaultKeep outlasts nearly all handlers, and keeps few IDs in the server's memory.
const DefaultKeep = time.Minute

// receipt is what an admitted request has been charged, for giving it back.
type receipt struct {
	id      string
	charges []Charge
}

func (l *Limit) canBeGivenBack() error {
	if l.Algorithm == LeakyBucket || l.Global {
		return invalid("Counts cannot give back a Leaky limit's turn, or a charge to a Global limit")
	}
	return nil
}

// serveAndCount serves a request, and gives its charges back unless its response counts. They
// also stand if the handler panics or the caller hangs up, as there is then no response to judge.
func (m *middleware) serveAndCount(next http.Handler, w http.ResponseWriter, r *http.Request, paid receipt) {
	status := httpsnoop.CaptureMetrics(next, w, r).Code
	if r.Context().Err() != nil || m.Counts(r, status) {
		return
	}
	ctx := m.timeouts.start(r.Context())
	var failures error
	for _, charge := range paid.charges {
		_, err := m.client.Settle(ctx, paid.id, charge.WithCost(0))
		// A policy may have nothing to settle: it is Allow, or all its limits have their own cost.
		if !charge.byPolicy || !errors.Is(err, ErrUnknownID) {
			failures = errors.Join(failures, err)
		}
	}
	if failures != nil {
		m.OnError(r, failures)
	}
}

func newReceipt(k *check, charges []Charge) receipt {
	return receipt{id: string(k.guard.text), charges: slices.Clone(charges)}
}
