package service

import "github.com/limitkv/limitkv/engine/limiter"

// validate checks one op or group. The rules of those that go by a policy are checked when
// they are known.
func validate(group []limiter.Op) error {
	withPolicy := false
	for i := range group {
		op := &group[i]
		switch {
		case op.Kind == limiter.Reset && len(op.Key) == 0:
			return limiter.ErrKeySize
		case op.ID != nil && len(op.ID) == 0:
			return limiter.ErrIDSize
		case op.Kind == limiter.Settle && op.Rule.Variant&limiter.Global != 0:
			return ErrSettleGlobal
		}
		withPolicy = withPolicy || op.Rule.Algorithm == byPolicy
	}
	if !withPolicy {
		return limiter.ValidateGroup(group)
	}
	if len(group) > limiter.MaxGroup {
		return limiter.ErrGroupSize
	}
	for _, op := range group {
		if op.Rule.Algorithm == byPolicy {
			op.Rule = limiter.Rule{Window: limiter.MinWindow}
		}
		op.More = false
		if err := op.Validate(); err != nil {
			return err
		}
	}
	return nil
}

func validateKeys(keys ...[]byte) error {
	for _, key := range keys {
		if err := validate([]limiter.Op{{Kind: limiter.Reset, Key: key}}); err != nil {
			return err
		}
	}
	return nil
}
