package testbed

import (
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
)

// Web is the address of a server's HTTP endpoints.
type Web string

// EnableHTTP turns on the HTTP endpoints, on a free port, from the server's next start.
func (s *Server) EnableHTTP() Web {
	addr := FreeAddr()
	s.Flags = append(s.Flags, "--http-addr", addr)
	return Web(addr)
}

// Get fetches a path, on a new connection, since the server may have restarted.
func (w Web) Get(path string) (status int, body string, err error) {
	client := http.Client{Timeout: Patience, Transport: &http.Transport{DisableKeepAlives: true}}
	response, err := client.Get("http://" + string(w) + path)
	if err != nil {
		return 0, "", err
	}
	defer response.Body.Close()
	data, err := io.ReadAll(response.Body)
	return response.StatusCode, string(data), err
}

// Metric finds a series, named with its labels, on a page of /metrics.
func Metric(page, series string) (float64, error) {
	for line := range strings.Lines(page) {
		if value, ok := strings.CutPrefix(line, series+" "); ok {
			return strconv.ParseFloat(strings.TrimSpace(value), 64)
		}
	}
	return 0, fmt.Errorf("no series is called %s", series)
}
