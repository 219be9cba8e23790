package commands

import (
	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/engine/policy"
	"github.com/limitkv/limitkv/service"
)

func inspect(s *session, args [][]byte) error {
	var report service.KeyReport
	err := s.waiting(func() (err error) {
		report, err = s.service.Inspect(args[0], s.revision)
		return err
	})
	if err != nil {
		return err
	}
	var rows []fields
	if ban := &report.Ban; ban.Left != 0 {
		var scope policy.Change
		scope.Key, scope.Prefix, scope.Network = ban.GetScope()
		rows = append(rows, scopeFields("ban", &scope, ban.Left))
	}
	// Released clients expect one row of type policy, so the hidden assignments have the type that RL.ASSIGNMENTS uses.
	rowType := "policy"
	for i := range report.Assignments {
		rows = append(rows, assignmentFields(rowType, &report.Assignments[i]))
		rowType = "assignment"
	}
	var pool service.Usage
	for i := range report.Usages {
		pool = report.Usages[i] // A pool sorts last, and a limiter has no leases.
		rows = append(rows, usageFields(&pool.Usage, report.Labels[i]))
	}
	s.out.Array(len(rows) + len(pool.Listed) + min(pool.Unlisted, 1))
	for _, row := range rows {
		row.write(s.out)
	}
	for _, lease := range pool.Listed {
		s.out.Map(4)
		s.out.TextField("type", "lease")
		s.out.TextField("id", lease.ID)
		s.out.IntField("cost", int64(lease.Cost))
		s.out.IntField("ttl_ms", millis(lease.Ends))
		s.conn.SendIfLarge()
	}
	if pool.Unlisted > 0 {
		s.out.Map(2)
		s.out.TextField("type", "more")
		s.out.IntField("leases", int64(pool.Unlisted))
	}
	return nil
}

func usageFields(u *limiter.Usage, label string) (f fields) {
	if u.Algorithm == limiter.Leases {
		f.text("type", "pool")
	} else {
		f.text("type", "limiter")
		f.text("algorithm", u.Algorithm.String())
		f.text("window", service.LimiterWindow(u.Window, u.Phase, u.Calendar, u.Variant))
		f.textIfSet("label", label)
		f.variant(u.Variant)
		f.number("capacity", int64(u.Capacity))
		f.number("locked_ms", millis(u.Locked))
		f.numberIfSet("ids", int64(u.IDs))
		f.numberIfSet("ids_ms", millis(u.IDsExpire))
	}
	remaining := u.Capacity - min(u.Used, u.Capacity)
	if u.Locked > 0 {
		remaining = 0
	}
	f.number("limit", int64(u.Limit))
	f.number("used", int64(u.Used))
	f.number("remaining", int64(remaining))
	f.number("reset_ms", millis(u.Reset))
	return f
}
