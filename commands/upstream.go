package commands

// upstream serves a region that has this server as its --upstream.
func upstream(s *session, args [][]byte) error {
	results, err := s.service.ExecuteForRegion(args[0], args[1])
	if err == nil {
		s.out.Bulk(results)
	}
	return err
}
