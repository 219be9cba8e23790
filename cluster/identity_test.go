package cluster

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestParsePeers(t *testing.T) {
	peers, err := ParsePeers(" n1 = a.example:1, n2=[::1]:2,\n")
	require.NoError(t, err)
	require.Equal(t, map[string]string{"n1": "a.example:1", "n2": "[::1]:2"}, peers)
	for list, want := range map[string]string{
		"a:1": "id=host:port", "n1=a": "host:port", "n1=a:0": "host:port", "n/1=a:1": "node ID",
		"n1=a:1,n1=b:1": "repeats", "n1=a:1,n2=a:1": "repeats",
	} {
		_, err := ParsePeers(list)
		require.ErrorContains(t, err, want, list)
	}
}

// Every peer that is accepted keeps its name and address apart from its incarnation.
func FuzzParsePeers(f *testing.F) {
	f.Add("n1=localhost:7001,n2=[::1]:7002")
	f.Fuzz(func(t *testing.T, list string) {
		peers, _ := ParsePeers(list)
		for name, address := range peers {
			id := serverID(name, "x")
			require.Equal(t, name, plain(id))
			require.Equal(t, address, plain(serverAddress(address, id)))
			require.Equal(t, "x", incarnationOf(serverAddress(address, id)))
		}
	})
}
