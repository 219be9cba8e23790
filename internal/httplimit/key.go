package httplimit

import (
	"crypto/sha256"
	"encoding/hex"
	"strings"
)

const (
	// MaxKeyBytes equals limiter.MaxKeyBytes, which the Go client does not import.
	MaxKeyBytes = 1024
	// hashMarker precedes a SHA-256 in a key. Percent-encoding never produces it.
	hashMarker = "%#"
)

// Escaper percent-encodes a set of bytes. The set includes the percent sign, so the encoding is injective.
type Escaper [256]bool

// NewEscaper returns an escaper for extraBytes and for the bytes that have a meaning in every key:
// the colon, which ends a prefix, and the braces of a hash tag.
func NewEscaper(extraBytes string) *Escaper {
	var e Escaper
	for _, c := range []byte("%:{}" + extraBytes) {
		e[c] = true
	}
	return &e
}

// AppendEscaped appends text to dst, with the escaper's bytes percent-encoded.
func AppendEscaped[Text string | []byte](dst []byte, text Text, e *Escaper) []byte {
	const digits = "0123456789ABCDEF"
	for i := range len(text) {
		if c := text[i]; e[c] {
			dst = append(dst, '%', digits[c>>4], digits[c&15])
		} else {
			dst = append(dst, c)
		}
	}
	return dst
}

// HashedBytes is the number of bytes that AppendHash appends.
const HashedBytes = len(hashMarker) + 2*sha256.Size

// AppendHash appends to dst the representation of a value that is too long for a key.
func AppendHash(dst []byte, hash [sha256.Size]byte) []byte {
	return hex.AppendEncode(append(dst, hashMarker...), hash[:])
}

// headerValueEscaper prevents a header's value from selecting another prefix or a shard.
var headerValueEscaper = NewEscaper("")

// AppendHeaderKey appends the encoding of a header's value to prefix, and returns the complete key.
// The value is percent-encoded, or hashed if the key would otherwise exceed MaxKeyBytes.
// The value of an Authorization header is normalized first.
func AppendHeaderKey(prefix []byte, name, value string) []byte {
	if strings.EqualFold(name, "Authorization") {
		value = normalizeAuthorization(value)
	}
	if len(prefix)+len(value) <= MaxKeyBytes {
		if key := AppendEscaped(prefix, value, headerValueEscaper); len(key) <= MaxKeyBytes {
			return key
		}
	}
	return AppendHash(prefix, sha256.Sum256([]byte(value)))
}

// normalizeAuthorization returns value with the conventional spelling of its scheme, and one space
// after it. Schemes are case-insensitive, so each spelling would otherwise get its own quota.
// A value without a scheme, such as a bare token, is returned unchanged.
func normalizeAuthorization(value string) string {
	end := strings.IndexAny(value, " \t")
	if end <= 0 || strings.ContainsFunc(value[:end], isNotTokenCharacter) {
		return value
	}
	return normalizeScheme(value[:end]) + " " + strings.TrimLeft(value[end:], " \t")
}

// isNotTokenCharacter reports whether c is outside the token grammar of RFC 9110.
func isNotTokenCharacter(c rune) bool {
	return c <= ' ' || c > '~' || strings.ContainsRune(`"(),/:;<=>?@[\]{}`, c)
}

// conventionalSchemes has the conventional spelling of well-known schemes. A change to this list changes keys.
var conventionalSchemes = []string{
	"Bearer", "Basic", "ApiKey", "Api-Key", "AWS", "AWS4-HMAC-SHA256", "Concealed", "Digest", "DPoP", "GNAP", "Hawk", "HMAC", "HMAC-SHA256",
	"HOBA", "JWT", "Key", "MAC", "Mutual", "Negotiate", "NTLM", "OAuth", "PrivateToken", "SCRAM-SHA-1", "SCRAM-SHA-256", "SharedKey",
	"Signature", "SSWS", "Token", "vapid",
}

// normalizeScheme returns the conventional spelling of scheme. An unknown scheme is returned unchanged:
// any other spelling would separate its keys from their existing usage, assignments and bans.
func normalizeScheme(scheme string) string {
	for _, conventional := range conventionalSchemes {
		if strings.EqualFold(scheme, conventional) {
			return conventional
		}
	}
	return scheme
}
