package gateway

import (
	"io"
	"net"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/limitkv/limitkv/internal/admission"
)

// endless is a caller that always has more to send.
type endless struct{ net.Conn }

func (endless) Read(into []byte) (int, error) { return len(into), nil }

func TestAConnectionPaysForItsUnfinishedRequests(t *testing.T) {
	pool, err := admission.NewPool(admission.Limits{Clients: 1, Memory: 8 << 20, Descriptors: 1024})
	require.NoError(t, err)
	conn := &Conn{Conn: endless{}, budget: &pool.Buffers}
	read := func(bytes int64) error {
		_, err := io.CopyN(io.Discard, conn, bytes)
		return err
	}
	require.NoError(t, read(10<<20))
	conn.Expect()
	conn.Expect()
	require.NoError(t, read(freeBytes))
	assert.Zero(t, pool.Bytes())
	require.NoError(t, read(1000))
	conn.Received()
	assert.EqualValues(t, copies*1000, pool.Bytes())
	require.ErrorIs(t, read(pool.Buffers.Size()/copies), errNoMemory)
	assert.LessOrEqual(t, pool.Bytes(), pool.Buffers.Size())
	conn.Received()
	assert.Zero(t, pool.Bytes())
}
