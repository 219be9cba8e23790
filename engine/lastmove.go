package engine

// LastMove returns the number of the latest slot migration of which the engine has applied a step, or 0.
func (o *Ownership) LastMove() uint64 { return o.move }
