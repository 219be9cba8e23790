package commands

import (
	"errors"
	"fmt"
	"log/slog"
	"net"
	"strconv"

	"github.com/limitkv/limitkv/internal/node"
)

// status is the node's, with an address for a single node that was given none: the one
// that this client reached it at.
func (s *session) status() node.Status {
	status := s.service.Status()
	if status.Self.ClientAddress == "" {
		status.Self.ClientAddress = s.conn.LocalAddr()
		status.Members = []node.Member{status.Self}
	}
	return status
}

// hostPort splits an address that is known to be sound.
func hostPort(address string) (host string, port int64) {
	host, digits, _ := net.SplitHostPort(address)
	port, _ = strconv.ParseInt(digits, 10, 64)
	return host, port
}

func membership(s *session, args [][]byte) (err error) {
	var change func() error
	switch sub, n := lower(args[0]), len(args)-1; {
	case sub == "status" && n == 0:
		s.writeStatus()
		return nil
	case s.rank != admin:
		return errNotAdmin
	case sub == "add" && n == 2:
		change = func() error { return s.service.AddMember(string(args[1]), string(args[2])) }
	case sub == "remove" && n == 1:
		change = func() error { return s.service.RemoveMember(string(args[1])) }
	case sub == "transfer" && n == 1:
		change = func() error { return s.service.TransferLeadership(string(args[1])) }
	case sub == "transfer" && n == 0:
		change = func() error { return s.service.TransferLeadership("") }
	default:
		return errors.New("ERR use RL.CLUSTER STATUS, ADD id address, REMOVE id or TRANSFER [id]")
	}
	// A change may move leadership, before which the leader waits for its busy connections.
	s.conn.WhileIdle(func() { err = change() })
	var attributes []slog.Attr
	for i, value := range args[1:] {
		attributes = append(attributes, slog.String([...]string{"id", "address"}[i], fmt.Sprintf("%.256s", value)))
	}
	s.audit("cluster "+lower(args[0]), err, attributes...)
	return s.okUnless(err)
}

func (s *session) writeStatus() {
	status := s.status()
	s.out.Map(9)
	s.out.TextField("mode", string(status.Mode))
	s.out.TextField("id", status.Self.ID)
	s.out.TextField("leader", status.Leader)
	s.out.Text("ready")
	s.out.Bool(status.Ready)
	s.out.IntField("term", int64(status.Term))
	s.out.IntField("applied", int64(status.Self.Applied))
	s.out.IntField("lag", int64(status.Lag))
	s.out.IntField("format", int64(status.Version))
	s.out.Text("members")
	s.out.Array(len(status.Members))
	for _, m := range status.Members {
		s.out.Map(8)
		s.out.TextField("id", m.ID)
		s.out.TextField("peer_address", m.PeerAddress)
		s.out.TextField("client_address", m.ClientAddress)
		s.out.Text("voter")
		s.out.Bool(m.Voter)
		s.out.Text("reachable")
		s.out.Bool(m.Reachable)
		s.out.IntField("applied", int64(m.Applied))
		s.out.IntField("supports_format", int64(m.Supports))
		s.out.IntField("diverged", oneIf(m.Diverged))
	}
}

func role(s *session, _ [][]byte) error {
	status := s.status()
	if !status.Leads() {
		host, port := hostPort(status.Primary().ClientAddress)
		state := "connect"
		if status.Ready {
			state = "connected"
		}
		s.out.Array(5)
		s.out.TextField("slave", host)
		s.out.Int(port)
		s.out.IntField(state, int64(status.Self.Applied))
		return nil
	}
	followers := status.Others(status.Self.ID)
	s.out.Array(3)
	s.out.IntField("master", int64(status.Self.Applied))
	s.out.Array(len(followers))
	for _, m := range followers {
		host, port := hostPort(m.ClientAddress)
		s.out.Texts(host, itoa(port), itoa(m.Applied))
	}
	return nil
}
