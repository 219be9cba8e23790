package envoy

import (
	"io"
	"net/http"

	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
)

// maxJSONBytes holds hundreds of descriptors. It is less than a gRPC message may have, because
// parsed JSON takes many times its size.
const maxJSONBytes = 64 << 10

// AnswerJSON answers POST /json, which takes and gives the gRPC messages as JSON. The caller has
// been authorized. There is an HTTP status with an error too.
func (s *Service) AnswerJSON(request io.Reader) (status int, reply []byte, err error) {
	c := s.newCall()
	defer s.release(c)
	reply, err = s.answerJSON(c, request)
	switch {
	case isUndecided(err):
		return http.StatusServiceUnavailable, nil, err
	case err != nil:
		return http.StatusBadRequest, nil, err
	case c.reply.OverallCode == codeOverLimit:
		return http.StatusTooManyRequests, reply, nil
	}
	return http.StatusOK, reply, nil
}

func (s *Service) answerJSON(c *call, body io.Reader) ([]byte, error) {
	text, err := io.ReadAll(http.MaxBytesReader(nil, io.NopCloser(body), maxJSONBytes))
	if err != nil {
		return nil, err
	}
	mode, text, err := extractModeFromJSON(text)
	if err != nil {
		return nil, err
	}
	var request rls.RateLimitRequest
	if err := protojson.Unmarshal(text, &request); err != nil {
		return nil, err
	}
	if c.message, err = (proto.MarshalOptions{}).MarshalAppend(c.message[:0], &request); err != nil {
		return nil, err
	}
	c.message = mode.appendField(c.message, requestModeField)
	if err := s.answer(c); err != nil {
		return nil, err
	}
	reply, err := protojson.Marshal(&c.reply)
	if err != nil {
		return nil, err
	}
	return mode.addToJSON(reply), nil
}
