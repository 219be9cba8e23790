package peer

import (
	"net"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

func TestAPeerMayBeSilentBetweenRequestsButNotWithinOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		near, far := net.Pipe()
		go func() {
			for range 2 {
				_, _ = far.Write([]byte("ab"))
				_, _ = far.Read(make([]byte, 1))
				time.Sleep(time.Hour)
			}
			_, _ = far.Write([]byte("a"))
		}()
		conn, buf := &incomingConn{Conn: near}, make([]byte, 1)
		read := func() error { _, err := conn.Read(buf); return err }
		for range 2 {
			require.NoError(t, read())
			require.NoError(t, read())
			_, err := conn.Write(buf)
			require.NoError(t, err)
		}
		require.NoError(t, read())
		require.ErrorIs(t, read(), os.ErrDeadlineExceeded)
	})
}
