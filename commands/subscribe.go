package commands

import (
	"errors"
	"fmt"
	"slices"
)

const (
	// switchMaster and replicaAdded are the only channels that the server publishes on.
	switchMaster = "+switch-master"
	replicaAdded = "+slave"
	// These bounds leave room for all of Sentinel's channels.
	maxSubscriptions = 64
	maxChannelBytes  = 256
)

type subscription struct {
	name    string
	pattern bool
}

// subscriptions is what a session listens to, and the primary that it last heard of.
type subscriptions struct {
	list    []subscription
	primary string
}

// subscribe makes SUBSCRIBE or PSUBSCRIBE.
func subscribe(reply string, pattern bool) func(*session, [][]byte) error {
	return func(s *session, names [][]byte) error {
		subs := s.subscriptions
		if subs == nil {
			status := s.status()
			subs = &subscriptions{primary: status.Primary().ClientAddress}
		}
		if len(subs.list)+len(names) > maxSubscriptions ||
			slices.ContainsFunc(names, func(name []byte) bool { return len(name) > maxChannelBytes }) {
			return errors.New("ERR too many or too long subscriptions: only " + switchMaster + " has messages")
		}
		s.guarded(func() { s.subscriptions = subs })
		for _, name := range names {
			if sub := (subscription{string(name), pattern}); !slices.Contains(subs.list, sub) {
				subs.list = append(subs.list, sub)
			}
			s.out.Push(3)
			s.out.Text(reply)
			s.out.IntField(string(name), int64(len(subs.list)))
		}
		return nil
	}
}

// unsubscribe makes UNSUBSCRIBE or PUNSUBSCRIBE.
func unsubscribe(reply string, pattern bool) func(*session, [][]byte) error {
	return func(s *session, names [][]byte) error {
		subs := s.subscriptions
		if subs == nil {
			subs = &subscriptions{}
		}
		if len(names) == 0 {
			for _, sub := range subs.list {
				if sub.pattern == pattern {
					names = append(names, []byte(sub.name))
				}
			}
		}
		if len(names) == 0 {
			s.out.Push(3)
			s.out.Text(reply)
			s.out.Null()
			s.out.Int(int64(len(subs.list)))
		}
		for _, name := range names {
			subs.list = slices.DeleteFunc(subs.list, func(sub subscription) bool { return sub == subscription{string(name), pattern} })
			s.out.Push(3)
			s.out.Text(reply)
			s.out.IntField(string(name), int64(len(subs.list)))
		}
		if len(subs.list) == 0 {
			s.guarded(func() { s.subscriptions = nil })
		}
		return nil
	}
}

// LeaderChanged makes subscribers look at who leads. Any goroutine may call it.
func (s *Server) LeaderChanged() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, session := range s.sessions {
		if session.subscriptions != nil {
			session.conn.Wake()
		}
	}
}

// announcePrimary publishes +switch-master and +slave if the leader differs from the last one announced to this session.
func (s *session) announcePrimary() {
	status := s.status()
	old, primary := s.subscriptions.primary, status.Primary()
	if primary.ClientAddress == old || primary.ID != status.Leader {
		return
	}
	s.subscriptions.primary = primary.ClientAddress
	oldHost, oldPort := hostPort(old)
	host, port := hostPort(primary.ClientAddress)
	s.publish(switchMaster, fmt.Sprintf("%s %s %d %s %d", masterName, oldHost, oldPort, host, port))
	// Redis Sentinel also announces the previous master as a replica. node-redis depends on that:
	// its subscription patterns do not match +switch-master.
	s.publish(replicaAdded, fmt.Sprintf("slave %s %s %d @ %s %s %d", old, oldHost, oldPort, masterName, host, port))
}

// publish writes message once for each of this session's subscriptions that matches channel.
func (s *session) publish(channel, message string) {
	for _, sub := range s.subscriptions.list {
		if !sub.pattern && sub.name == channel {
			s.out.Push(3)
			s.out.Text("message")
		} else if matches, err := compileGlob(sub.name); sub.pattern && err == nil && matches(channel) {
			s.out.Push(4)
			s.out.TextField("pmessage", sub.name)
		} else {
			continue
		}
		s.out.TextField(channel, message)
	}
}
