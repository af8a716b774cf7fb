# The CPU's image. docs/service.md shows how to run it.
FROM python:3.13 AS build
RUN python -m venv /opt/tokenmill
COPY . /source
RUN /opt/tokenmill/bin/pip install --no-cache-dir /source

FROM python:3.13-slim
COPY --from=build /opt/tokenmill /opt/tokenmill
# Downloads, packed weights and stored responses all go under the home, whoever the user is.
RUN install -d -m 1777 /data
ENV PATH=/opt/tokenmill/bin:$PATH HOME=/data
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 8000
ENTRYPOINT ["tokenmill"]
CMD ["info"]
