package client

import "time"

// Never is the Wait of a denied call that cannot pass however long it waits.
const Never time.Duration = -1

// Result is the server's decision. Its zero value, which comes with every error, is a denial.
type Result struct {
	Allowed bool
	// Limit is the most that Remaining can be.
	Limit int64
	// Remaining is the whole units left after the call.
	Remaining int64
	// Wait, if denied, is the time until the same call passes, or Never. If allowed, it
	// is the time until the caller's turn, which is 0 except for a Leaky limit.
	Wait time.Duration
	// Reset is the time until Remaining is back at Limit.
	Reset time.Duration
}

// MultiResult is the decision on several charges.
type MultiResult struct {
	// Result has the longest Wait, and the figures of the limiter with least remaining or,
	// in a denial, of the one with that wait.
	Result
	// Each has a result for each charge, in order. Allowed says whether it alone would have passed.
	Each []Result
}

// resultFields is the length of a decision on the wire.
const resultFields = 5

func resultOf(fields []int64, unit time.Duration) (Result, error) {
	if len(fields) != resultFields {
		return Result{}, errReplyShape
	}
	return Result{
		Allowed: fields[0] > 0, Limit: fields[1], Remaining: fields[2],
		Wait: max(time.Duration(fields[3])*unit, Never), Reset: time.Duration(fields[4]) * unit,
	}, nil
}

// multiResultOf reads the reply to an RL.MCHECK of n charges.
func multiResultOf(rows []any, n int) (_ MultiResult, err error) {
	if len(rows) != 1+n {
		return MultiResult{}, errReplyShape
	}
	results := make([]Result, len(rows))
	for i, row := range rows {
		values, _ := row.([]any)
		fields := make([]int64, 0, resultFields)
		for _, value := range values {
			if field, ok := value.(int64); ok {
				fields = append(fields, field)
			}
		}
		if results[i], err = resultOf(fields, time.Millisecond); err != nil {
			return MultiResult{}, err
		}
	}
	return MultiResult{results[0], results[1:]}, nil
}
