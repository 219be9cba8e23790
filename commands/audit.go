package commands

import "log/slog"

// audit logs an administrative write that is not part of a batch. err is its outcome.
func (s *session) audit(action string, err error, attributes ...slog.Attr) {
	s.service.Audit(s.conn.RemoteAddr(), action, err, attributes...)
}
