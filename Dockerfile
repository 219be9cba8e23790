# docker build -t limitkv .
# docker run -p 127.0.0.1:6379:6379 -v limitkv:/data -e LIMITKV_PASSWORD limitkv

ARG BUILDER=golang:1.26

FROM ${BUILDER} AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
RUN CGO_ENABLED=0 go build -trimpath -ldflags=-s -o /out/limitkv ./cmd/limitkv && mkdir /out/data

FROM scratch
COPY --from=build /out/limitkv /usr/local/bin/limitkv
# --upstream-tls verifies the upstream's certificate against the system roots.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/ca-certificates.crt
# A new volume takes its owner from this directory.
COPY --from=build --chown=65532:65532 /out/data /data
USER 65532:65532
# This address is beyond loopback, so the server refuses to start without a password or
# LIMITKV_NO_AUTH=true. Configure it with variables: the health check sees those, but no flags.
ENV LIMITKV_ADDR=:6379 LIMITKV_DATA_DIR=/data TMPDIR=/data PATH=/usr/local/bin
VOLUME /data
EXPOSE 6379
HEALTHCHECK --interval=5s --timeout=5s --start-period=30s CMD ["limitkv", "healthcheck"]
ENTRYPOINT ["limitkv"]
