package client

import (
	"context"
	"time"
)

// Reservation is an estimated charge, which can be corrected once if it was allowed.
type Reservation struct {
	Result
	// ID lets another process correct the charge, with Client.Settle.
	ID string

	client *Client
	charge Charge
}

// Reserve charges an estimate that can be settled for the time keep, which is at most a
// day and must outlast the work. Unsettled, the estimate stands. After ErrUncertain, the
// reservation can still be settled at 0 to undo a charge that may have been made.
func (c *Client) Reserve(ctx context.Context, estimate Charge, keep time.Duration) (r Reservation, err error) {
	r = Reservation{ID: NewID(), client: c, charge: estimate}
	if keep < time.Millisecond {
		return r, invalid("a reservation needs a time to keep it for, longer than the work it pays for")
	}
	r.Result, err = c.verdict(ctx, c.newCheck(r.ID, max(keep, c.timing.keep(ctx))), []Charge{estimate})
	return r, err
}

// Settle replaces the estimate with the actual cost; 0 is a refund. Settling again does nothing.
func (r Reservation) Settle(ctx context.Context, actual int64) error {
	_, err := r.client.Settle(ctx, r.ID, r.charge.WithCost(actual))
	return err
}

// Settle corrects the charge that Reserve or CheckOnce made under id to the cost of actual.
// With a ByPolicy charge, it corrects each of the key's limiters, even if the plan has changed since.
// It returns false if that was already done, perhaps by a copy of this call whose reply was lost.
func (c *Client) Settle(ctx context.Context, id string, actual Charge) (bool, error) {
	if err := actual.validate(); err != nil {
		return false, err
	}
	if err := validateID(id); err != nil {
		return false, err
	}
	counted := countedID(id)
	// RL.SETTLE needs COST even when it is the 1 that other commands leave out.
	n, err := c.count(ctx, actual.key, counted, append(actual.WithCost(1).WithDefault("").argsWithoutBlock("rl.settle"), "ID", counted, "COST", actual.cost)...)
	return n == 1, err
}
