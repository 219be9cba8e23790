package service

import (
	"bytes"
	"fmt"
	"net/netip"
	"strings"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/engine/policy"
	"github.com/limitkv/limitkv/internal/format"
)

// Each of these is a gigabyte or so with everyday keys, on every node.
const (
	MaxAssignments = 20_000_000
	MaxBans        = 20_000_000
)

// AddChange adds a change of a policy, an assignment or a ban to the call that is being added. The
// Limit of its result is how many things it set or removed. Until every shard has format 3, AddChange clears KeepFrom,
// InheritOverrides and KeepUsage in change, and refuses a Network and NoFrom.
func (s *Service) AddChange(b *Batch, change *policy.Change) error {
	if err := change.Validate(); err != nil {
		return err
	}
	if err := checkAddressKey(change); err != nil {
		return err
	}
	if err := s.validateLimiters(change.Policy.Limits); err != nil {
		return err
	}
	assigned, banned := s.PolicyCounts()
	switch verb := change.Verb; {
	case verb == policy.Assign && assigned >= MaxAssignments:
		return fmt.Errorf("there are already %d assignments: assign a PREFIX instead", MaxAssignments)
	case verb == policy.Ban && banned >= MaxBans:
		return fmt.Errorf("there are already %d bans: ban a PREFIX instead", MaxBans)
	}
	if err := s.admitChange(change); err != nil {
		return err
	}
	if err := s.adaptToFormat(b, change); err != nil {
		return err
	}
	b.Add(limiter.Configure).Change = change.Append(make([]byte, 0, len(change.Key)+len(change.Policy.Name)+16))
	return nil
}

// adaptToFormat gives change the meaning of format 2 if some shard lacks format 3, or returns an error if it has none.
func (s *Service) adaptToFormat(b *Batch, change *policy.Change) error {
	if change.MinVersion() < format.V3 || s.Shards().MinFormatVersion() >= format.V3 {
		return nil
	}
	// A node that has just started, or lags, must not fall back on a cluster that has format 3.
	if b.format == 0 {
		_, b.formatStatus = s.config.Node.Read()
		b.format = s.Shards().MinFormatVersion()
	}
	const upgradeNeeded = "%s needs format 3 on every shard, and the lowest active format is %d: finish the upgrade"
	switch {
	case b.formatStatus != limiter.OK:
		return StatusError(b.formatStatus)
	case b.format >= format.V3:
		return nil
	case change.Network.IsValid():
		return fmt.Errorf(upgradeNeeded, "CIDR", b.format)
	case change.NoFrom:
		return fmt.Errorf(upgradeNeeded, "FROM none with FOR", b.format)
	}
	change.KeepFrom = false
	change.InheritOverrides = false
	change.KeepUsage = false
	return nil
}

// nat64Network holds the IPv6 addresses that gateways key by their embedded IPv4 address.
var nat64Network = netip.MustParsePrefix("64:ff9b::/96")

// checkAddressKey refuses a Ban or Assign whose key ends in "ip:" and a network or an IPv6 address, unless that is a
// key, or with Prefix the start of a key, that a gateway can produce: an IPv4 address or a canonical IPv6 /64.
func checkAddressKey(change *policy.Change) error {
	const marker = "ip:"
	index := bytes.LastIndex(change.Key, []byte(marker))
	if index < 0 || change.Network.IsValid() || change.Verb != policy.Ban && change.Verb != policy.Assign {
		return nil
	}
	keyPrefix, text := change.Key[:index+len(marker)], string(change.Key[index+len(marker):])
	if !strings.ContainsAny(text, ":/") {
		return nil
	}
	addressText, _, _ := strings.Cut(text, "/")
	address, _ := netip.ParseAddr(addressText) // After a failure, ParseNetwork rejects the text of the zero Addr.
	address = address.WithZone("")
	network, isNetwork := policy.ParseNetwork(address.String() + text[len(addressText):])
	if !isNetwork {
		return nil
	}
	if network.Bits() >= nat64Network.Bits() && nat64Network.Contains(address) {
		network = netip.PrefixFrom(netip.AddrFrom4([4]byte(address.AsSlice()[12:])), network.Bits()-nat64Network.Bits()).Masked()
	}
	if network.Addr().Is6() {
		gatewayKey := netip.PrefixFrom(address, 64).Masked().String()
		if gatewayKey == text || change.Prefix && strings.HasPrefix(gatewayKey, text) {
			return nil
		}
	}
	command := fmt.Sprintf("RL.BAN %.80s", quoteArgument(keyPrefix))
	if change.Verb == policy.Assign {
		command = fmt.Sprintf("RL.ASSIGN %.80s %s", quoteArgument(keyPrefix), change.Policy.Name)
	}
	return fmt.Errorf("no gateway key can equal %.120q, because gateways use an IPv4 address or an IPv6 /64: use %s CIDR %s",
		change.Key, command, network)
}

// quoteArgument returns text as redis-cli takes it, in quotes only if it needs them.
func quoteArgument(text []byte) string {
	if bytes.ContainsFunc(text, func(c rune) bool { return c <= ' ' || c > '~' || c == '"' || c == '\'' }) {
		return fmt.Sprintf("%+q", text)
	}
	return string(text)
}

// validateLimiters refuses limits that would count in the same limiter.
func (s *Service) validateLimiters(limits []policy.Limit) error {
	ops := make([]limiter.Op, len(limits))
	for i := range limits {
		s.setRule(&ops[i].Rule, &limits[i], s.Time())
		for j := range i {
			if ops[i].SameLimiter(&ops[j]) {
				return fmt.Errorf("limits '%s' and '%s' name the same limiter: they need another algorithm or window", limits[j].Label, limits[i].Label)
			}
		}
	}
	return nil
}

// finishChanges notes the revision that a batch's changes reached, and finds out why any was
// rejected. The log says only that it was, so the reason comes from trying it again, in thought.
func (s *Service) finishChanges(b *Batch) {
	var view View
	var err error
	for i := range b.Ops {
		switch result := &b.Results[i]; {
		case b.Ops[i].Kind != limiter.Configure:
		case result.Status == limiter.OK:
			b.Revision = max(b.Revision, result.Remaining)
		case result.Status == limiter.Rejected && err == nil:
			if view.engine == nil {
				view, err = s.View(result.Remaining)
			}
			if change, _ := policy.Decode(b.Ops[i].Change); err == nil { // It was valid when it was added.
				b.reject(i, 1, view.Policies().Check(&change, view.now))
			}
		}
	}
}
