package envoy

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"

	"google.golang.org/protobuf/encoding/protowire"
)

// quotaMode is a request's own quota_mode field, which is unrelated to a rule's quota_mode.
// No release of go-control-plane has the field, so this file encodes it in protobuf and in JSON.
type quotaMode uint64

const (
	// modeDefault charges according to the number of hits.
	modeDefault quotaMode = 0
	// modeCheck changes no state.
	modeCheck quotaMode = 1
	// modeConsume charges the hits whatever the decision.
	modeConsume quotaMode = 2
)

var modeNames = map[quotaMode]string{modeCheck: "CHECK", modeConsume: "CONSUME"}

// The field's number in RateLimitRequest and in RateLimitResponse.
const (
	requestModeField = 4
	replyModeField   = 8
)

func (m quotaMode) validate() error {
	if m > modeConsume {
		return newModeError(strconv.FormatInt(int64(m), 10))
	}
	return nil
}

func newModeError(value string) error {
	return fmt.Errorf("unknown quota_mode %s: expected CHECK (%d) or CONSUME (%d)", value, modeCheck, modeConsume)
}

// appendField appends the mode to a protobuf message as the given field, unless it is modeDefault.
func (m quotaMode) appendField(message []byte, field protowire.Number) []byte {
	if m == modeDefault {
		return message
	}
	return protowire.AppendVarint(protowire.AppendTag(message, field, protowire.VarintType), uint64(m))
}

// addToJSON returns object, a non-empty JSON object, with the mode as its first member unless it is modeDefault.
func (m quotaMode) addToJSON(object []byte) []byte {
	if m == modeDefault {
		return object
	}
	return slices.Concat([]byte(`{"quotaMode":"`+modeNames[m]+`",`), object[1:])
}

// extractModeFromJSON returns the mode of a JSON request, and the request without that member.
func extractModeFromJSON(request []byte) (mode quotaMode, remainder []byte, err error) {
	if !bytes.Contains(request, []byte(`"quota`)) {
		return modeDefault, request, nil
	}
	var members map[string]json.RawMessage
	if err := json.Unmarshal(request, &members); err != nil {
		return modeDefault, nil, err
	}
	// Only one spelling is removed, so protojson rejects a request that has both.
	for _, name := range []string{"quotaMode", "quota_mode"} {
		if value, found := members[name]; found {
			if mode, err = parseJSONMode(value); err != nil {
				return modeDefault, nil, err
			}
			delete(members, name)
			remainder, err = json.Marshal(members)
			return mode, remainder, err
		}
	}
	return modeDefault, request, nil
}

// parseJSONMode accepts an enum's name, its number, or null.
func parseJSONMode(value json.RawMessage) (mode quotaMode, err error) {
	for known, name := range modeNames {
		if string(value) == `"`+name+`"` {
			return known, nil
		}
	}
	if err := json.Unmarshal(value, &mode); err != nil {
		return modeDefault, newModeError(string(value))
	}
	return mode, nil
}
