package cluster

import (
	"fmt"
	"net"
	"regexp"
	"strconv"
	"strings"

	"github.com/hashicorp/raft"
)

// Raft knows a node as "id/incarnation" at "host:port/incarnation". A node that was wiped
// has a new incarnation, so to Raft it is a new server, and traffic for the old one is
// refused in the handshake.

func serverID(name, incarnation string) raft.ServerID { return raft.ServerID(name + "/" + incarnation) }

func serverAddress(address string, id raft.ServerID) raft.ServerAddress {
	return raft.ServerAddress(address + "/" + incarnationOf(id))
}

// plain returns an ID or an address without its incarnation.
func plain[S ~string](s S) string {
	before, _, _ := strings.Cut(string(s), "/")
	return before
}

func incarnationOf[S ~string](s S) string {
	_, after, _ := strings.Cut(string(s), "/")
	return after
}

var (
	namePattern = regexp.MustCompile(`^[A-Za-z0-9._-]{1,64}$`)
	hostPattern = regexp.MustCompile(`^[A-Za-z0-9._:%-]{1,253}$`)
)

// CheckID refuses what cannot be a node's ID.
func CheckID(id string) error {
	if !namePattern.MatchString(id) {
		return fmt.Errorf("node ID %.80q must be 1 to 64 letters, digits, dots, dashes or underscores", id)
	}
	return nil
}

// CheckAddress refuses what cannot be dialled.
func CheckAddress(address string) error {
	host, port, _ := net.SplitHostPort(address)
	if number, err := strconv.ParseUint(port, 10, 16); err != nil || number == 0 || !hostPattern.MatchString(host) {
		return fmt.Errorf("address %.80q must be host:port", address)
	}
	return nil
}

// ParsePeers reads "id=host:port,id=host:port".
func ParsePeers(list string) (map[string]string, error) {
	peers, taken := map[string]string{}, map[string]bool{}
	for _, item := range strings.FieldsFunc(list, func(c rune) bool { return c == ',' || c == '\n' }) {
		id, address, ok := strings.Cut(item, "=")
		if id, address = strings.TrimSpace(id), strings.TrimSpace(address); id == "" && !ok {
			continue
		}
		if !ok {
			return nil, fmt.Errorf("%.80q must be id=host:port", item)
		}
		if err := CheckID(id); err != nil {
			return nil, err
		}
		if err := CheckAddress(address); err != nil {
			return nil, err
		}
		if peers[id] != "" || taken[address] {
			return nil, fmt.Errorf("%q repeats an ID or an address", item)
		}
		peers[id], taken[address] = address, true
	}
	return peers, nil
}
