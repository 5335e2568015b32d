from jaxba.edges.cli.commands import main

main()
