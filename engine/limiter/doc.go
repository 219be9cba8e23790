// Package limiter is the arithmetic of rate limiting: rules, ops, results, the state of one
// limiter, and their encodings. It is pure. Time is an argument, nothing is shared, and it does
// not know where states are kept.
//
// A store holds one State for each limiter and one for each remembered ID, under the names that
// AppendName gives. To execute an op it copies those states into Drafts, advances them to the
// present, calls Decide, and stores the drafts if Decide says that they changed.
//
// Start with decide.go and check.go, which are the same for all algorithms. They ask their questions
// of state.go, which hands them to window.go, bucket.go, log.go or pool.go.
package limiter
