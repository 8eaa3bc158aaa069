"""The command line with no health service, whose package a GPU machine may lack."""

from eigenstream.launch.cli import main
from eigenstream.server import service

if __name__ == "__main__":
    service._add_health_service = lambda server: lambda: None
    main()
