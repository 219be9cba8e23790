// Package onethread is imported, for its effect, by tests that run many goroutines on virtual time.
// Under the race detector it keeps them to one thread, because the detector itself crashes when two
// threads run the timers of one synctest bubble (golang/go#78156). It judges by the order that
// synchronisation gives, so it still finds races on one thread.
package onethread
