package limiter

// ElementSize estimates the memory of the state's log entries or leases, and returns how many of
// them are live at now. Both are 0 for the other algorithms.
func (s *State) ElementSize(r *Rule, now Micros) (bytes, count int) {
	return s.TreeBytes() + len(s.log.open.data), int(s.used(r, now).entries)
}
