package commands

import "fmt"

// maxPatternBytes bounds a match to the product of this and the length of the name.
const maxPatternBytes = 1024

// compileGlob returns a matcher for a Redis glob pattern.
func compileGlob(pattern string) (func(string) bool, error) {
	if len(pattern) > maxPatternBytes {
		return nil, fmt.Errorf("ERR invalid pattern %s: its length is %d bytes, and the maximum is %d",
			quote([]byte(pattern)), len(pattern), maxPatternBytes)
	}
	return func(name string) bool { return matchGlob(pattern, name) }, nil
}

// matchGlob matches bytes as Redis does, with *, ?, [a-z], [^a] and \. Every pattern is valid.
func matchGlob(pattern, name string) bool {
	// After a mismatch, the last * takes one more byte. Earlier ones never need to.
	var patternAfterStar, nameAfterStar string
	hasStar := false
	for name != "" {
		if pattern != "" && pattern[0] == '*' {
			hasStar = true
			pattern = pattern[1:]
			patternAfterStar = pattern
			nameAfterStar = name
			continue
		}
		if rest, matched := matchByte(pattern, name[0]); matched {
			pattern = rest
			name = name[1:]
			continue
		}
		if !hasStar {
			return false
		}
		nameAfterStar = nameAfterStar[1:]
		pattern = patternAfterStar
		name = nameAfterStar
	}
	for pattern != "" && pattern[0] == '*' {
		pattern = pattern[1:]
	}
	return pattern == ""
}

// matchByte matches c against the first element of pattern, which is not *, and returns the remaining elements.
func matchByte(pattern string, c byte) (rest string, matched bool) {
	switch {
	case pattern == "":
		return "", false
	case pattern[0] == '?':
		return pattern[1:], true
	case pattern[0] == '[':
		return matchClass(pattern[1:], c)
	case pattern[0] == '\\' && len(pattern) > 1:
		return pattern[2:], pattern[1] == c
	}
	return pattern[1:], pattern[0] == c
}

// matchClass matches c against the character class whose [ precedes class. As in Redis, a range may be descending or
// end with ], and the end of the pattern closes the class.
func matchClass(class string, c byte) (rest string, matched bool) {
	negated := class != "" && class[0] == '^'
	if negated {
		class = class[1:]
	}
	for class != "" {
		switch {
		case class[0] == '\\' && len(class) > 1:
			matched = matched || class[1] == c
			class = class[2:]
		case class[0] == ']':
			return class[1:], matched != negated
		case len(class) > 2 && class[1] == '-':
			matched = matched || min(class[0], class[2]) <= c && c <= max(class[0], class[2])
			class = class[3:]
		default:
			matched = matched || class[0] == c
			class = class[1:]
		}
	}
	return "", matched != negated
}
