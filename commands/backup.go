package commands

import (
	"errors"
	"io"

	"github.com/limitkv/limitkv/internal/node"
)

// backupPieceBytes is few round trips for a large backup, and a small reply to hold.
const backupPieceBytes = 256 << 10

// backup returns the next piece of a snapshot that the first call takes, and nil after the last.
func backup(s *session, _ [][]byte) error {
	if s.backup == nil {
		file, err := s.service.Shards().Backup()
		if errors.Is(err, node.ErrNoLeader) {
			return err
		}
		if err != nil {
			return errors.New("IOERR cannot write the backup: " + err.Error())
		}
		s.backup = file
	}
	piece, err := io.ReadAll(io.LimitReader(s.backup, backupPieceBytes))
	switch {
	case err != nil:
		s.endBackup()
		return errors.New("IOERR cannot read the backup: " + err.Error())
	case len(piece) == 0:
		s.endBackup()
		s.out.Null()
	default:
		s.out.Bulk(piece)
	}
	return nil
}

func (s *session) endBackup() {
	if s.backup != nil {
		_ = s.backup.Close() // It was only read.
		s.backup = nil
	}
}
