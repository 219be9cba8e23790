package client

import (
	"context"
	"fmt"
	"time"
)

// Wait blocks until all the charges are made and, for a Leaky limit, until its turn has
// come. It returns ErrNever if they cannot pass. If the wait would outlast the deadline of
// ctx, it returns at once with an error that is context.DeadlineExceeded.
//
// Waiters are served in order only by a Leaky limit, whose turn is spent even if Wait
// then gives up.
func (c *Client) Wait(ctx context.Context, charges ...Charge) error {
	for {
		result, err := c.verdict(ctx, c.newCheck("", c.timing.keep(ctx)), charges)
		switch deadline, timed := ctx.Deadline(); {
		case err != nil:
			return err
		case result.Wait == Never:
			return ErrNever
		case result.Allowed && result.Wait == 0:
			return nil
		case timed && time.Until(deadline) < result.Wait:
			return fmt.Errorf("limitkv: would have to wait %v: %w", result.Wait, context.DeadlineExceeded)
		}
		if err := sleep(ctx, result.Wait); err != nil || result.Allowed {
			return err
		}
	}
}
