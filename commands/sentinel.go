package commands

import (
	"errors"

	"github.com/limitkv/limitkv/internal/node"
)

// To a Sentinel client, every node is a sentinel that watches one master of this name.
const masterName = "limitkv"

func sentinel(s *session, args [][]byte) error {
	status := s.status()
	primary := status.Primary()
	sub, named := lower(args[0]), len(args) == 2 && string(args[1]) == masterName
	switch {
	case sub == "masters" && len(args) == 1:
		s.out.Array(1)
		s.writeInstance(&status, primary, "master")
	case sub == "myid" && len(args) == 1:
		s.out.Text(redisID(status.Self))
	case len(args) != 2:
		return errSubcommand("sentinel", args)
	case sub == "get-master-addr-by-name" && named:
		host, port := hostPort(primary.ClientAddress)
		s.out.Texts(host, itoa(port))
	case sub == "get-master-addr-by-name":
		s.out.NullArray()
	case !named:
		return errors.New("ERR No such master with that name: it is " + masterName)
	case sub == "master":
		s.writeInstance(&status, primary, "master")
	case sub == "replicas" || sub == "slaves":
		s.writeInstances(&status, status.Others(primary.ID), "slave")
	case sub == "sentinels":
		s.writeInstances(&status, status.Others(status.Self.ID), "sentinel")
	default:
		return errSubcommand("sentinel", args)
	}
	return nil
}

func (s *session) writeInstances(status *node.Status, members []node.Member, role string) {
	s.out.Array(len(members))
	for _, m := range members {
		s.writeInstance(status, m, role)
	}
}

func (s *session) writeInstance(status *node.Status, m node.Member, role string) {
	name, flags := m.ClientAddress, role
	if role == "master" {
		name = masterName
	} else if !m.Reachable {
		flags += ",s_down,disconnected"
	}
	host, port := hostPort(m.ClientAddress)
	masterHost, masterPort := hostPort(status.Primary().ClientAddress)
	s.out.TextMap("name", name, "ip", host, "port", itoa(port), "runid", redisID(m), "flags", flags,
		"role-reported", role, "master-host", masterHost, "master-port", itoa(masterPort), "master-link-status", "ok",
		"num-slaves", itoa(max(len(status.Members)-1, 0)), "num-other-sentinels", itoa(max(len(status.Members)-1, 0)),
		"quorum", itoa(len(status.Members)/2+1), "config-epoch", itoa(status.Term))
}
