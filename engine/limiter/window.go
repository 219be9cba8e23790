package limiter

// window is the state of a fixed window or a sliding counter. A fixed window is a
// sliding one that never has a previous count.
type window struct {
	ends              Micros
	current, previous uint64
}

func (w *window) advance(r *Rule, now Micros) {
	if now >= w.ends {
		if r.Algorithm == Fixed || now >= w.ends+r.Window {
			*w = window{}
			return
		}
		*w = window{ends: w.ends + r.Window, previous: w.current}
	}
	// Once the previous window weighs less than one unit, it never counts again.
	if w.previous != 0 && w.weight(now).less(uint128{lo: uint64(r.Window)}) {
		w.previous = 0
	}
}

// weight is the previous count times the time left in the current window.
func (w *window) weight(now Micros) uint128 { return mul(w.previous, uint64(w.ends-now)) }

func (w *window) used(r *Rule, now Micros) uint64 {
	if w.previous == 0 {
		return w.current
	}
	return w.current + w.weight(now).divFloor(uint64(r.Window))
}

func (w *window) charge(r *Rule, cost uint64, env *Env) {
	if w.current|w.previous == 0 {
		w.ends = r.windowEnd(env.Now, env.WallOffset)
	}
	w.current += cost
}

func (w *window) refund(r *Rule, cost uint64, ended Micros) {
	switch ended {
	case w.ends:
		w.current -= min(cost, w.current)
	case w.ends - r.Window:
		w.previous -= min(cost, w.previous)
	}
}

func (w *window) until(r *Rule, room uint64, now Micros) Micros {
	switch {
	case w.current > room && r.Algorithm == Fixed:
		return w.ends - now
	case w.current > room:
		return w.ends + r.Window - lastShare(r, w.current, room) - now
	case w.previous > room-w.current:
		return max(0, w.ends-lastShare(r, w.previous, room-w.current)-now)
	default:
		return 0
	}
}

// lastShare returns the longest time left in a window at which a previous count
// weighs no more than room: the largest t with floor(count × t / window) <= room.
func lastShare(r *Rule, count, room uint64) Micros {
	return Micros(mul(room+1, uint64(r.Window)).divCeil(count) - 1)
}
