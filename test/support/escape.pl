# A worker that edits a file and leaves a descendant behind: perl escape.pl KIND FOLDER exit|stay
# All its processes hold FOLDER/witness, a FIFO, so a test can tell whether any is left without looking for them.
# They give up when the folder goes, or after a minute, and then write FOLDER/expired.
use strict;
use POSIX qw(setsid);

my ($kind, $folder, $ending) = @ARGV;
my $deadline = time + 60;

sub put { open my $file, '>', $_[0] or return; print $file $_[1] }
sub pause { select undef, undef, undef, $_[0] }
sub wanted { -e "$folder/witness" && time < $deadline }
sub announce { put "$folder/stray", $$ }
sub expire { put "$folder/expired", $kind; exit }
sub linger { pause 0.1 while wanted; expire }
sub silence { open STDOUT, '>', '/dev/null'; open STDERR, '>', '/dev/null' }
sub detach { silence; setsid; exit if fork }

sub chain {
  my ($each_hop) = @_;
  for my $hop (1 .. 40_000) {
    last unless wanted;
    exit if fork;
    $each_hop->();
    announce if $hop == 10;
    pause 0.001;
  }
  expire;
}

my %kinds = (
  'hold-stdout' => sub { announce; linger },
  'setsid' => sub { silence; setsid; announce; linger },
  'double-fork' => sub { detach; announce; linger },
  'clear-environment' => sub { detach; %ENV = (); exec $^X, $0, 'hold-stdout', $folder, 'descendant' },
  'ignore-term' => sub { $SIG{TERM} = 'IGNORE'; detach; announce; linger },
  'stop' => sub { detach; announce; kill 'STOP', $$; linger },
  'chain' => sub { detach; chain sub {} },
  'chain-of-sessions' => sub { detach; chain \&setsid },
  'last-words' => sub { $SIG{TERM} = sub { pause 0.2; put 'last-words.txt', "bye\n"; exit }; detach; announce; linger },
);
$kinds{$kind}->() if $ending eq 'descendant';

$^F = 255; # Keeps the witness open across exec.
open my $witness, '+<', "$folder/witness" or die "no witness: $!";
put 'edit.txt', "edited\n";
$kinds{$kind}->() unless fork;
pause 0.01 while !-s "$folder/stray" && wanted;
put "$folder/worker", $$;
linger if $ending eq 'stay';
